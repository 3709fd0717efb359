"""torchvision's models. Only those loaded by name know their preprocessing and labels."""

import json
from pathlib import Path
from typing import Any, final

from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.images import Preprocess
from bicam.models.adapter import Adapter, head_size, load_state
from bicam.models.hub import CONFIG, Files

_FAMILIES = {f"torchvision.models.{name}" for name in ("vision_transformer", "swin_transformer")}


@final
class Torchvision(Adapter):
    name = "torchvision"

    def owns(self, module: nn.Module) -> bool:
        return type(module).__module__ in _FAMILIES

    def create(self, source: str | Files, pretrained: bool, headless: bool) -> nn.Module:
        from safetensors.torch import load_file
        from torchvision.models import get_model, get_model_weights

        name = source if isinstance(source, str) else str(source.read(CONFIG)["torchvision"])
        weights = get_model_weights(name)["DEFAULT"]
        if pretrained and isinstance(source, str):
            module = get_model(name, weights=weights)
        else:
            size = {"image_size": weights.transforms().crop_size[0]}
            module = get_model(name, **(size if name.startswith("vit") else {}))
        if pretrained and isinstance(source, Files):
            state = load_file(source.require("model.safetensors"))
            self.reset_head(module, head_size(state) or 1000)
            load_state(module, state)
        module.bicam_name = name
        return module

    def save(self, module: Any, folder: Path) -> None:
        from safetensors.torch import save_model

        if not hasattr(module, "bicam_name"):
            raise BicamError("only a torchvision model loaded as torchvision/NAME can be saved")
        (folder / CONFIG).write_text(json.dumps({"torchvision": module.bicam_name}))
        save_model(module, str(folder / "model.safetensors"))

    def _weights(self, module: Any) -> Any:
        from torchvision.models import get_model_weights

        return hasattr(module, "bicam_name") and get_model_weights(module.bicam_name)["DEFAULT"]

    def preprocess(self, module: Any, download: bool) -> Preprocess | None:
        weights = self._weights(module)
        return Preprocess.convert(weights.transforms()) if weights else None

    def labels(self, module: Any) -> tuple[str, ...] | None:
        weights = self._weights(module)
        return tuple(weights.meta["categories"]) if weights else None

    def heads(self, module: Any) -> list[nn.Linear]:
        head = module.heads if hasattr(module, "heads") else module.head
        return [layer for layer in head.modules() if isinstance(layer, nn.Linear)][-1:]

    def reset_head(self, module: Any, classes: int) -> None:
        parent = getattr(module, "heads", module)
        parent.head = nn.Linear(parent.head.in_features, classes)

    def tokens(self, module: Any, inputs: Tensor) -> Tensor:
        found: list[Tensor] = []
        with module.encoder.register_forward_hook(lambda _, args, output: found.append(output)):
            module(inputs)
        return found[0]
