"""The image processor, tokenizer or chat processor that comes with a transformers model."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from bicam.errors import BicamError, failing_as
from bicam.images import Preprocess
from bicam.models.transformers_files import origin_of, read_saved

TOKENIZER_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"),
    *("spiece.model", "tokenizer.model", "vocab.json", "merges.txt"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_CHAT_FILES = (
    *("chat_template.jinja", "chat_template.json", "added_tokens.json"),
    "video_preprocessor_config.json",
)


def preprocess_of(module: Any, *, download: bool) -> Preprocess | None:
    if not (files := origin_of(module, download=download)):
        return None
    if found := files.fetch_all(PROCESSOR_FILES):
        return _converted(files.folder, *(path.read_bytes() for path in found))
    if files.trouble:
        raise BicamError(f"cannot get the image processor: {files.trouble}")
    return None


@lru_cache(maxsize=32)
def _converted(folder: Path, *contents: bytes) -> Preprocess:
    """Remembered by its files' `contents`, since a folder can be written again at any time."""
    from transformers import AutoImageProcessor

    with failing_as(f"cannot use the image processor in {folder}"):
        return Preprocess.convert(read_saved(AutoImageProcessor, folder))


def image_processor_of(module: Any) -> Any:
    from transformers import AutoImageProcessor

    return _companion(module, AutoImageProcessor, "image processor", PROCESSOR_FILES)


def tokenizer_of(module: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = _companion(module, AutoTokenizer, "tokenizer", TOKENIZER_FILES)
    if tokenizer is None:
        raise BicamError(
            f"{type(module).__name__} comes with no tokenizer: give load() one, or its processor "
            "as preprocess"
        )
    return tokenizer


def chat_processor_of(module: Any) -> Any:
    from transformers import AutoProcessor

    others = (*TOKENIZER_FILES, *_CHAT_FILES)
    processor = _companion(module, AutoProcessor, "processor", PROCESSOR_FILES, others)
    if processor is None:
        raise BicamError(
            f"{type(module).__name__} comes with no processor: give load() one as preprocess"
        )
    return processor


def _companion(
    module: Any, kind: Any, what: str, names: Sequence[str], others: Sequence[str] = ()
) -> Any:
    """Read from the model's files, which may include `others`. None if none of `names` is there."""
    files = origin_of(module, download=True)
    if not files or not files.fetch_all(names):
        return None
    files.fetch_all(others)
    with failing_as(f"cannot use the {what} of {files}"):
        return read_saved(kind, files.folder)
