"""timm's models."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, final

from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.images import Preprocess
from bicam.labels import imagenet
from bicam.models.adapter import Adapter, config_labels
from bicam.models.hub import CONFIG, Files, resolve

_EMBEDDING_WIDTHS = (384, 512, 640, 768, 1024, 1152, 1280)
"""Among timm's own checkpoints, only CLIP towers have a last layer of these sizes."""


def _weight_files(config: dict[str, Any]) -> tuple[str, str]:
    """The file that a pretrained config names on the hub, after its safetensors twin."""
    name = config.get("hf_hub_filename") or "pytorch_model.bin"
    return name.replace("pytorch_model", "model").replace(".bin", ".safetensors"), name


def timm_preprocess(module: Any, config: dict[str, Any]) -> Preprocess | None:
    """timm's own transform for a pretrained config, at the size that the module takes."""
    from timm.data import resolve_data_config

    channels = len(config.get("mean") or ())
    if channels != getattr(module, "in_chans", 3):
        return None
    settings = resolve_data_config(pretrained_cfg=config)
    size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    settings["input_size"] = (channels, *(size or settings["input_size"][1:]))
    return _transform(**{k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()})


@lru_cache(maxsize=32)
def _transform(**settings: Any) -> Preprocess:
    from timm.data import create_transform
    from torchvision.transforms import Grayscale

    pipeline = create_transform(**settings)
    if len(settings["mean"]) == 1:  # timm leaves this to the code that reads the photos.
        pipeline.transforms.insert(0, Grayscale())
    return Preprocess.convert(pipeline)


@final
class Timm(Adapter):
    name = "timm"

    def owns(self, module: nn.Module) -> bool:
        return type(module).__module__.startswith("timm.") and hasattr(module, "get_classifier")

    def create(self, source: str | Files, pretrained: bool, headless: bool) -> nn.Module:
        """A name may end in timm's `@revision`."""
        import timm

        if isinstance(source, Files):
            if pretrained and source.repository:
                config = source.read(CONFIG)
                source.require(*_weight_files(config.get("pretrained_cfg", config)))
            module = timm.create_model(f"local-dir:{source.folder}", pretrained)
            module.pretrained_cfg["hf_hub_id"] = source.repository
            return module
        name, _, revision = source.partition("@")
        known = timm.models.get_pretrained_cfg(name)
        if pretrained and known and known.hf_hub_id:
            names = _weight_files(known.to_dict())
            repository, _, pinned = known.hf_hub_id.partition("@")
            path = resolve(repository, revision or pinned or None, *names).require(*names)
            local = {"file": str(path), "custom_load": path.suffix == ".npz"}
            return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=local)
        if revision:
            raise BicamError(f"revision has no meaning here: nothing of {name} comes from the hub")
        return timm.create_model(name, pretrained)

    def adopt(self, module: Any, files: Files) -> bool:
        config = files.read(CONFIG) if files.fetch(CONFIG) else {}
        if "pretrained_cfg" not in config:
            return False
        named = {key: config.get(key) for key in ("label_names", "label_descriptions")}
        origin = {"num_classes": module.num_classes, "hf_hub_id": None}
        module.pretrained_cfg = config["pretrained_cfg"] | named | origin
        return True

    def save(self, module: Any, folder: Path) -> None:
        from timm.models import save_for_hf

        save_for_hf(module, folder, safe_serialization=True)

    def preprocess(self, module: Any, download: bool) -> Preprocess | None:
        return timm_preprocess(module, getattr(module, "pretrained_cfg", None) or {})

    def labels(self, module: Any) -> tuple[str, ...] | None:
        config = getattr(module, "pretrained_cfg", None) or {}
        if module.num_classes != config.get("num_classes"):
            return None
        if names := config.get("label_names"):
            labels = config_labels(names, module.num_classes)
            described = config.get("label_descriptions") or {}
            return tuple(described.get(name, name) for name in labels) if labels else None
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

    def projects(self, module: Any) -> bool:
        from timm.models import get_pretrained_cfg

        config = getattr(module, "pretrained_cfg", None) or {}
        if module.num_classes not in _EMBEDDING_WIDTHS or "architecture" not in config:
            return False
        name = config["architecture"]
        tagged = f"{name}.{config['tag']}" if config.get("tag") else name
        with suppress(RuntimeError):  # For a tag that is not timm's own.
            if getattr(get_pretrained_cfg(tagged), "num_classes", None) == module.num_classes:
                return True
        return "clip" in name
