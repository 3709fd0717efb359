"""Hugging Face transformers' models."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, final

from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.images import Preprocess
from bicam.labels import read_labels
from bicam.models.adapter import NO_HEAD, Adapter, State, Windows, check_fit, head_size, lineage

_HEADS = ("classifier", "cls_classifier", "distillation_classifier")


def _classes(**names: str) -> frozenset[str]:
    return frozenset(f"transformers.models.{m}.modeling_{m}.{name}" for m, name in names.items())


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the load report, whose findings become our errors, and its progress bar."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _cached_first(fetch: Any, name: str | Path, download: bool = True, **options: Any) -> Any:
    """Asking the hub about each cached file is slow, and takes a minute with no network."""
    options["trust_remote_code"] = False
    with _quietly():
        try:
            return fetch.from_pretrained(name, local_files_only=True, **options)
        except OSError:
            if not download or Path(name).is_dir():
                raise
            return fetch.from_pretrained(name, **options)


@lru_cache(maxsize=32)
def _preprocess(name: str, download: bool) -> Preprocess | None:
    from transformers import AutoImageProcessor

    try:
        return Preprocess.convert(_cached_first(AutoImageProcessor, name, download))
    except (OSError, ValueError):
        return None


@final
class Transformers(Adapter):
    name = "transformers"
    blocks = _classes(
        vit="ViTLayer",
        deit="DeiTLayer",
        dinov2="Dinov2Layer",
        dinov2_with_registers="Dinov2WithRegistersLayer",
        dinov3_vit="DINOv3ViTLayer",
        beit="BeitLayer",
        clip="CLIPEncoderLayer",
        siglip="SiglipEncoderLayer",
        swin="SwinLayer",
        swinv2="Swinv2Layer",
    )
    pools = _classes(siglip="SiglipMultiheadAttentionPoolingHead")

    def owns(self, module: nn.Module) -> bool:
        return "transformers.modeling_utils.PreTrainedModel" in lineage(module)

    def create(self, name: str | Path, state: State | None, headless: bool) -> nn.Module:
        import torch
        from transformers import AutoConfig, AutoModelForImageClassification

        options: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True}
        with _quietly():
            if state is None:
                module, report = _cached_first(
                    AutoModelForImageClassification, name, weights_only=True, **options
                )
            else:
                config = _cached_first(AutoConfig, name)
                config.num_labels = head_size(state, *_HEADS) or config.num_labels
                with torch.device("meta"):
                    kind = type(AutoModelForImageClassification.from_config(config))
                module, report = kind.from_pretrained(
                    None, config=config, state_dict=state, ignore_mismatched_sizes=True, **options
                )
                module.config.name_or_path = str(name)
        missing = {key for key in report["missing_keys"] if key.split(".")[0] not in _HEADS}
        unexpected = report["unexpected_keys"] if state else ()
        check_fit(missing, unexpected, [key for key, *_ in report["mismatched_keys"]])
        if report["missing_keys"] and not headless:
            raise BicamError(NO_HEAD.format(name=name))
        return module

    def save(self, module: Any, folder: Path) -> None:
        with _quietly():
            module.save_pretrained(folder)

    def preprocess(self, module: Any, download: bool) -> Preprocess | None:
        if not (name := module.config.name_or_path):
            return None
        # A folder can be written again at any time, so its answer is not remembered.
        return (_preprocess.__wrapped__ if Path(name).is_dir() else _preprocess)(name, download)

    def labels(self, module: Any) -> tuple[str, ...] | None:
        names = read_labels(module.config.id2label or {})
        stale = any(head.out_features != len(names) for head in self.heads(module))
        return None if stale or names[0] == "LABEL_0" else names

    def multi_label(self, module: Any) -> bool:
        return module.config.problem_type == "multi_label_classification"

    def heads(self, module: Any) -> list[nn.Linear]:
        children = (child for name, child in module.named_children() if name in _HEADS)
        linear = ([m for m in child.modules() if hasattr(m, "out_features")] for child in children)
        return [layers[-1] for layers in linear if layers]

    def reset_head(self, module: Any, classes: int) -> None:
        for name in _HEADS:
            if hasattr(module, name):
                setattr(module, name, nn.Linear(getattr(module, name).in_features, classes))
        module.num_labels = module.config.num_labels = classes

    def tokens(self, module: Any, inputs: Tensor) -> Tensor:
        return module.base_model(inputs, **self.keywords(module, inputs)).last_hidden_state

    def keywords(self, module: Any, inputs: Tensor) -> dict[str, Any]:
        size = getattr(module.config, "image_size", None)
        if tuple(inputs.shape[2:]) in (size, (size, size)):
            return {}
        option = "interpolate_pos_encoding"
        return {option: True} if option in inspect.signature(module.forward).parameters else {}

    def projection(self, block: Any) -> nn.Module:
        names = ("o_proj", "out_proj", "attention.output.dense")
        return next(module for name, module in block.named_modules() if name.endswith(names))

    def windows(self, block: Any, args: tuple[Any, ...]) -> Windows | None:
        if not hasattr(block, "shift_size"):
            return None
        size, shift = int(block.window_size), int(block.shift_size)
        return Windows(tuple(args[1]), (size, size), (shift, shift), pads_first=True)
