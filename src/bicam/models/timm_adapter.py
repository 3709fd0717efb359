"""timm's models."""

import math
from pathlib import Path
from typing import Any, ClassVar, final

from torch import Tensor, nn

from bicam.images import Preprocess
from bicam.labels import imagenet, read_labels
from bicam.models.adapter import Adapter, State, Windows, head_size, load_state


@final
class Timm(Adapter):
    name = "timm"
    blocks = frozenset(
        f"timm.models.{name}"
        for name in (
            "vision_transformer.Block",
            "vision_transformer.ResPostBlock",
            "beit.Block",
            "eva.EvaBlock",
            "eva.EvaBlockPostNorm",
            "swin_transformer.SwinTransformerBlock",
            "swin_transformer_v2.SwinTransformerV2Block",
        )
    )
    pools = frozenset({"timm.layers.attention_pool.AttentionPoolLatent"})
    not_for_rows: ClassVar = {"rope": None}

    def owns(self, module: nn.Module) -> bool:
        return type(module).__module__.startswith("timm.") and hasattr(module, "get_classifier")

    def create(self, name: str | Path, state: State | None, headless: bool) -> nn.Module:
        import timm

        if isinstance(name, Path):
            name = f"local-dir:{name}"
        elif "/" in name:
            name = f"hf-hub:{name}"
        module = timm.create_model(name, pretrained=state is None)
        if state is not None:
            if (classes := head_size(state, "head", "head.fc")) not in (None, module.num_classes):
                module.reset_classifier(classes)
            load_state(module, state)
        return module

    def save(self, module: Any, folder: Path) -> None:
        from timm.models._hub import save_for_hf

        save_for_hf(module, folder, safe_serialization=True)

    def preprocess(self, module: Any, download: bool) -> Preprocess | None:
        config = getattr(module, "pretrained_cfg", None) or {}
        mode = config.get("crop_mode", "center")
        if "mean" not in config or mode == "border":
            return None
        if len(config["mean"]) != getattr(module, "in_chans", 3):
            return None
        embedding = getattr(module, "patch_embed", None)
        crop = getattr(embedding, "img_size", None) or config["input_size"][1:]
        height, width = (math.floor(side / (config.get("crop_pct") or 0.875)) for side in crop)
        size = height if height == width and mode == "center" else (height, width)
        return Preprocess(size, crop, config["interpolation"], config["mean"], config["std"])

    def labels(self, module: Any) -> tuple[str, ...] | None:
        config = getattr(module, "pretrained_cfg", None) or {}
        if module.num_classes != config.get("num_classes"):
            return None
        if names := config.get("label_names"):
            described = config.get("label_descriptions") or {}
            return tuple(described.get(name, name) for name in read_labels(names))
        # A class count alone proves nothing: only timm's own checkpoints are taken as ImageNet's.
        if str(config.get("hf_hub_id")).startswith("timm/"):
            from timm.data import infer_imagenet_subset

            if subset := infer_imagenet_subset(config):
                return tuple(imagenet(subset).values())
        return None

    def heads(self, module: Any) -> list[nn.Linear]:
        found = module.get_classifier()
        return [
            head
            for head in (found if isinstance(found, tuple) else [found])
            if not isinstance(head, nn.Identity)
        ]

    def reset_head(self, module: Any, classes: int) -> None:
        module.reset_classifier(classes)

    def tokens(self, module: Any, inputs: Tensor) -> Tensor:
        return module.forward_features(inputs)

    def projection(self, block: Any) -> nn.Module:
        return block.attn.proj

    def windows(self, block: Any, args: tuple[Any, ...]) -> Windows | None:
        if not hasattr(block, "shift_size"):
            return None
        grid = args[0].shape[1], args[0].shape[2]
        return Windows(grid, tuple(block.window_size), tuple(block.shift_size), pads_first=False)
