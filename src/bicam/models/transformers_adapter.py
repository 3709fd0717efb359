"""Hugging Face transformers' models."""

import copy
import inspect
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, final

import torch
from torch import Tensor, nn

from bicam.errors import BicamError, failing_as
from bicam.images import Preprocess
from bicam.models.adapter import (
    NO_HEAD,
    TEXT_ONLY,
    Adapter,
    State,
    check_fit,
    config_labels,
    lineage,
)
from bicam.models.hub import CONFIG, Files
from bicam.models.readout import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bicam.models.timm_adapter import Timm, timm_preprocess
from bicam.models.transformers_files import quietly, read_model, read_saved, with_origin
from bicam.models.transformers_processors import PROCESSOR_FILES, preprocess_of

_HEADS = ("classifier", "cls_classifier", "distillation_classifier")
_INTERPOLATE = "interpolate_pos_encoding"
_TASKS = {
    "single_label_classification": SINGLE_LABEL,
    "multi_label_classification": MULTI_LABEL,
    "regression": REGRESSION,
}


def _check_not_text_only(config: Any, name: str) -> None:
    import transformers as tf

    kinds = (
        tf.MODEL_FOR_CAUSAL_LM_MAPPING,
        tf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        tf.MODEL_FOR_MASKED_LM_MAPPING,
    )
    if not hasattr(config, "vision_config") and any(type(config) in kind for kind in kinds):
        raise BicamError(TEXT_ONLY.format(name=name))


@lru_cache(maxsize=32)
def _parameters(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)


def _blank(kind: Any, files: Files, config: Any) -> Any:
    module = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    return with_origin(module, files)


def _pretrained(kind: Any, files: Files, config: Any) -> tuple[Any, set[str], dict[str, Any]]:
    """A model, the weights that its files lack, and the saved shapes of those that do not fit."""
    if files.repository:
        files.weights()  # Downloads them.
    options = {"config": config, "dtype": torch.float32, "weights_only": True}
    module, report = read_model(kind, files.folder, **options)
    misfits = {key: shape for key, shape, _ in report["mismatched_keys"]}
    return with_origin(module, files), set(report["missing_keys"]), misfits


def _has_gaps(names: dict[int, str]) -> bool:
    return set(names) != set(range(len(names)))


def _wrapped(module: Any) -> Any:
    """The timm model inside a TimmWrapper; None for any other."""
    return getattr(module, "timm_model", None)


@final
class Transformers(Adapter):
    name = "transformers"

    def owns(self, module: nn.Module) -> bool:
        return "transformers.modeling_utils.PreTrainedModel" in lineage(module)

    def create(self, source: str | Files, pretrained: bool, headless: bool) -> nn.Module:
        import transformers as tf
        from transformers.initialization import no_init_weights

        assert isinstance(source, Files)
        config = read_saved(tf.AutoConfig, source.folder)
        if type(config) not in tf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            if type(config) in tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                return self._vision_language(source, config, pretrained=pretrained)
            _check_not_text_only(config, str(source))
        if headless or not pretrained:
            config.num_labels = config.num_labels or 2  # A head to be resized.
        if pretrained:
            return self._classifier(source, config, headless=headless)
        with quietly(), no_init_weights():
            return _blank(tf.AutoModelForImageClassification, source, config)

    def _vision_language(self, files: Files, config: Any, *, pretrained: bool) -> nn.Module:
        from transformers import AutoModelForImageTextToText

        if not pretrained:
            return _blank(AutoModelForImageTextToText, files, config)
        files.fetch("generation_config.json")  # It names the tokens that end an answer.
        module, missing, misfits = _pretrained(AutoModelForImageTextToText, files, config)
        check_fit(missing, (), misfits)
        return module

    def _classifier(self, files: Files, config: Any, *, headless: bool) -> nn.Module:
        from transformers import AutoModelForImageClassification

        module, missing, misfits = _pretrained(AutoModelForImageClassification, files, config)
        if "classifier.weight" in misfits and _has_gaps(config.id2label):
            # transformers takes the number of names for the number of classes.
            classes = misfits["classifier.weight"][0]
            unnamed = [f"LABEL_{index}" for index in range(classes)]
            config.id2label = dict(enumerate(config_labels(config.id2label, classes) or unnamed))
            return self._classifier(files, config, headless=headless)
        heads = self.heads(module)
        in_heads = tuple(f"{name}." for name, child in module.named_modules() if child in heads)
        check_fit([key for key in missing if not key.startswith(in_heads)], (), misfits)
        if missing and not headless:
            raise BicamError(NO_HEAD.format(name=files))
        return module

    def create_encoder(self, source: Files) -> nn.Module:
        import transformers as tf

        config = read_saved(tf.AutoConfig, source.folder)
        saved_as = (config.architectures or [""])[0]
        if "ForImageClassification" in saved_as:
            return self.create(source, pretrained=True, headless=False)
        kind = getattr(tf, saved_as) if saved_as.endswith("WithProjection") else tf.AutoModel
        module, missing, misfits = _pretrained(kind, source, config)
        check_fit([key for key in missing if not key.startswith("pooler.")], (), misfits)
        return module

    def writes(self, module: Any) -> bool:
        return module.can_generate()

    def embedding(self, module: Any, returned: Any) -> Any:
        """ViT's pooler is a dense layer that most checkpoints never trained, so it is left out."""
        if not isinstance(returned, Mapping):
            return returned
        if "image_embeds" in returned:
            return returned["image_embeds"]
        has_dense_pooler = hasattr(getattr(module, "pooler", None), "dense")
        if "pooler_output" in returned and not has_dense_pooler:
            return returned["pooler_output"]
        tokens = returned["last_hidden_state"]
        if hasattr(getattr(module, "embeddings", None), "cls_token"):
            return tokens[:, 0]
        return tokens.mean(1) if tokens.ndim == 3 else tokens.mean((2, 3))

    def rename(self, module: Any, state: State) -> State:
        """Files keep the keys of transformers 4, which only `from_pretrained` translates."""
        own = module.state_dict()
        if state.keys() >= own.keys() or not state:
            return state
        config = copy.deepcopy(module.config)
        with failing_as("the weights do not fit this architecture"):
            twin, report = read_model(type(module), None, config=config, state_dict=dict(state))
        misfits = [key for key, *_ in report["mismatched_keys"]]
        check_fit((), set(report["unexpected_keys"]) - set(own), set(misfits) - set(state))
        blank = {*report["missing_keys"], *misfits}
        renamed = {key: tensor for key, tensor in twin.state_dict().items() if key not in blank}
        return renamed | {key: state[key] for key in own.keys() & state.keys()}

    def moved_layers(self, module: Any) -> dict[str, str]:
        from transformers.core_model_loading import revert_weight_conversion

        weights = {k: v for k, v in module.state_dict().items() if k.endswith(".weight")}
        in_memory = {tensor.data_ptr(): key for key, tensor in weights.items()}
        return {
            key.removesuffix(".weight"): in_memory[tensor.data_ptr()].removesuffix(".weight")
            for key, tensor in revert_weight_conversion(module, weights).items()
            if in_memory.get(tensor.data_ptr(), key) != key
        }

    def adopt(self, module: Any, files: Files) -> bool:
        from transformers import AutoConfig

        if files.fetch(*PROCESSOR_FILES):
            module.bicam_files = files
        if not files.fetch(CONFIG):
            return False
        config = read_saved(AutoConfig, files.folder)
        for name in ("id2label", "label2id", "problem_type", "pretrained_cfg"):
            if hasattr(config, name):
                setattr(module.config, name, getattr(config, name))
        return True

    def save(self, module: Any, folder: Path) -> None:
        with quietly():
            module.save_pretrained(folder)

    def preprocess(self, module: Any, download: bool) -> Preprocess | None:
        if inner := _wrapped(module):
            config = getattr(module.config, "pretrained_cfg", None) or inner.pretrained_cfg
            return timm_preprocess(inner, config)
        return preprocess_of(module, download=download)

    def labels(self, module: Any) -> tuple[str, ...] | None:
        names, heads = module.config.id2label or {}, self.heads(module)
        count = getattr(heads[0], "out_features", 0) if heads else len(names)
        stale = count != len(names) and not _has_gaps(names)
        if stale or not names or names.get(0) == "LABEL_0":
            return None
        return config_labels(names, count)

    def task(self, module: Any) -> str | None:
        return _TASKS.get(module.config.problem_type)

    def heads(self, module: Any) -> list[nn.Linear]:
        if inner := _wrapped(module):
            return Timm().heads(inner)
        children = (child for name, child in module.named_children() if name in _HEADS)
        linear = ([m for m in child.modules() if hasattr(m, "out_features")] for child in children)
        return [layers[-1] for layers in linear if layers]

    def reset_head(self, module: Any, classes: int) -> None:
        if inner := _wrapped(module):
            inner.reset_classifier(classes)
            vars(module.config).pop("label_names", None)  # It would be saved in place of ours.
        for name in _HEADS:
            if hasattr(module, name):
                setattr(module, name, nn.Linear(getattr(module, name).in_features, classes))
        module.num_labels = module.config.num_labels = classes

    def tokens(self, module: Any, inputs: Tensor) -> Tensor:
        if inner := _wrapped(module):
            return inner.forward_features(inputs)
        return self.call(module.base_model, module, inputs).last_hidden_state

    def call(self, wrapper: nn.Module, module: Any, pixels: Tensor, **extras: Any) -> Any:
        size, parameters = (
            getattr(module.config, "image_size", None),
            _parameters(type(module).forward),
        )
        if tuple(pixels.shape[2:]) not in (size, (size, size)) and _INTERPOLATE in parameters:
            extras.setdefault(_INTERPOLATE, True)
        if "pixel_values" in parameters[2:]:  # A model of text and images takes the text first.
            return wrapper(pixel_values=pixels, **extras)
        return wrapper(pixels, **extras)
