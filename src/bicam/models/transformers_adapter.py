"""Hugging Face transformers' models."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, final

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
from bicam.models.hub import CONFIG, Files, cached, resolve
from bicam.models.readout import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bicam.models.timm_adapter import Timm, timm_preprocess

_HEADS = ("classifier", "cls_classifier", "distillation_classifier")
_INTERPOLATE = "interpolate_pos_encoding"
_TASKS = {
    "single_label_classification": SINGLE_LABEL,
    "multi_label_classification": MULTI_LABEL,
    "regression": REGRESSION,
}
TOKENIZER_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"),
    *("spiece.model", "tokenizer.model", "vocab.json", "merges.txt"),
)
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_CHAT_FILES = (
    *("chat_template.jinja", "chat_template.json", "added_tokens.json"),
    "video_preprocessor_config.json",
)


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


def _read(kind: Any, folder: Path | None, **options: Any) -> Any:
    with _quietly():
        return kind.from_pretrained(folder, trust_remote_code=False, **options)


def _read_model(kind: Any, folder: Path | None, **options: Any) -> tuple[Any, dict[str, Any]]:
    """A model, and the report of which weights did not fit it."""
    return _read(kind, folder, output_loading_info=True, ignore_mismatched_sizes=True, **options)


def _origin(module: Any, download: bool) -> Files | None:
    """Where a module came from. If the user loaded it, that is the commit in the cache."""
    name = module.config.name_or_path
    if hasattr(module, "bicam_files"):
        return module.bicam_files if download else Files(module.bicam_files.folder)
    if name and Path(name).is_dir():
        return Files(Path(name))
    if name.count("/") != 1 or name.startswith((".", "/")):
        return None
    folder = cached(name, None, CONFIG)
    if download:
        return resolve(name, folder.name if folder else None, CONFIG)
    return Files(folder) if folder else None


@lru_cache(maxsize=32)
def _processor(folder: Path, *contents: bytes) -> Preprocess:
    """Remembered by its files' `contents`, since a folder can be written again at any time."""
    from transformers import AutoImageProcessor

    with failing_as(f"cannot use the image processor in {folder}"):
        return Preprocess.convert(_read(AutoImageProcessor, folder))


def tokenizer_of(module: Any) -> Any:
    from transformers import AutoTokenizer

    files = _origin(module, download=True)
    if not files or not [name for name in TOKENIZER_FILES if files.find(name)]:
        raise BicamError(
            f"{type(module).__name__} comes with no tokenizer: give load() one, or its processor "
            "as preprocess"
        )
    with failing_as(f"cannot use the tokenizer of {files}"):
        return _read(AutoTokenizer, files.folder)


def image_processor_of(module: Any) -> Any:
    from transformers import AutoImageProcessor

    files = _origin(module, download=True)
    if not files or not [name for name in _PROCESSORS if files.find(name)]:
        return None
    return _read(AutoImageProcessor, files.folder)


def chat_processor_of(module: Any) -> Any:
    from transformers import AutoProcessor

    files = _origin(module, download=True)
    if not files or not [name for name in _PROCESSORS if files.find(name)]:
        raise BicamError(
            f"{type(module).__name__} comes with no processor: give load() one as preprocess"
        )
    for name in (*TOKENIZER_FILES, *_CHAT_FILES):
        files.find(name)
    with failing_as(f"cannot use the processor of {files}"):
        return _read(AutoProcessor, files.folder)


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


def _from(files: Files, module: Any) -> Any:
    module.name_or_path = module.config.name_or_path = str(files)
    module.bicam_files = files
    return module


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
        import torch
        import transformers as tf
        from transformers import AutoConfig, AutoModelForImageClassification
        from transformers.initialization import no_init_weights

        assert isinstance(source, Files)
        config = _read(AutoConfig, source.folder)
        if type(config) not in tf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            if type(config) in tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                return self._vision_language(source, config, pretrained)
            _check_not_text_only(config, str(source))
        if headless or not pretrained:
            config.num_labels = config.num_labels or 2  # A head to be resized.
        if pretrained:
            module = self._pretrained(source, config, headless)
        else:
            with _quietly(), no_init_weights():
                module = AutoModelForImageClassification.from_config(
                    config, dtype=torch.float32, trust_remote_code=False
                )
        return _from(source, module)

    def _vision_language(self, files: Files, config: Any, pretrained: bool) -> nn.Module:
        import torch
        from transformers import AutoModelForImageTextToText

        if not pretrained:
            module = AutoModelForImageTextToText.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
            return _from(files, module)
        files.weights()
        files.find("generation_config.json")  # It names the tokens that end an answer.
        options = {"config": config, "dtype": torch.float32, "weights_only": True}
        module, report = _read_model(AutoModelForImageTextToText, files.folder, **options)
        check_fit(report["missing_keys"], (), [key for key, *_ in report["mismatched_keys"]])
        return _from(files, module)

    def create_encoder(self, source: Files) -> nn.Module:
        import torch
        import transformers

        config = _read(transformers.AutoConfig, source.folder)
        saved_as = (config.architectures or [""])[0]
        if "ForImageClassification" in saved_as:
            return self.create(source, pretrained=True, headless=False)
        if source.repository:
            source.weights()
        kind = (
            getattr(transformers, saved_as)
            if saved_as.endswith("WithProjection")
            else transformers.AutoModel
        )
        options = {"config": config, "dtype": torch.float32, "weights_only": True}
        module, report = _read_model(kind, source.folder, **options)
        missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
        check_fit(missing, (), [key for key, *_ in report["mismatched_keys"]])
        return _from(source, module)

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

    def _pretrained(self, files: Files, config: Any, headless: bool) -> Any:
        import torch
        from transformers import AutoModelForImageClassification

        if files.repository:
            files.weights()
        options = {"config": config, "dtype": torch.float32, "weights_only": True}
        module, report = _read_model(AutoModelForImageClassification, files.folder, **options)
        misfits = {key: shape for key, shape, _ in report["mismatched_keys"]}
        if "classifier.weight" in misfits and _has_gaps(config.id2label):
            # transformers takes the number of names for the number of classes.
            classes = misfits["classifier.weight"][0]
            unnamed = [f"LABEL_{index}" for index in range(classes)]
            config.id2label = dict(enumerate(config_labels(config.id2label, classes) or unnamed))
            return self._pretrained(files, config, headless)
        heads = self.heads(module)
        in_heads = tuple(f"{name}." for name, child in module.named_modules() if child in heads)
        check_fit([k for k in report["missing_keys"] if not k.startswith(in_heads)], (), misfits)
        if report["missing_keys"] and not headless:
            raise BicamError(NO_HEAD.format(name=files))
        return module

    def rename(self, module: Any, state: State) -> State:
        """Files keep the keys of transformers 4, which only `from_pretrained` translates."""
        own = module.state_dict()
        if state.keys() >= own.keys() or not state:
            return state
        config = copy.deepcopy(module.config)
        with failing_as("the weights do not fit this architecture"):
            twin, report = _read_model(type(module), None, config=config, state_dict=dict(state))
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

        if files.find(*_PROCESSORS):
            module.bicam_files = files
        if not files.find(CONFIG):
            return False
        config = _read(AutoConfig, files.folder)
        for name in ("id2label", "label2id", "problem_type", "pretrained_cfg"):
            if hasattr(config, name):
                setattr(module.config, name, getattr(config, name))
        return True

    def save(self, module: Any, folder: Path) -> None:
        with _quietly():
            module.save_pretrained(folder)

    def preprocess(self, module: Any, download: bool) -> Preprocess | None:
        if inner := _wrapped(module):
            config = getattr(module.config, "pretrained_cfg", None) or inner.pretrained_cfg
            return timm_preprocess(inner, config)
        if not (files := _origin(module, download)):
            return None
        if found := [path for name in _PROCESSORS if (path := files.find(name))]:
            return _processor(files.folder, *(path.read_bytes() for path in found))
        if files.trouble:
            raise BicamError(f"cannot get the image processor: {files.trouble}")
        return None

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
