"""Reading what transformers saved, and remembering where a model came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bicam.models.hub import CONFIG, Files, cached, resolve


@contextmanager
def quietly() -> Iterator[None]:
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


def read_saved(kind: Any, folder: Path | None, **options: Any) -> Any:
    with quietly():
        return kind.from_pretrained(folder, trust_remote_code=False, **options)


def read_model(kind: Any, folder: Path | None, **options: Any) -> tuple[Any, dict[str, Any]]:
    """A model, and the report of which weights did not fit it."""
    return read_saved(
        kind, folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )


def origin_of(module: Any, *, download: bool) -> Files | None:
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


def with_origin(module: Any, files: Files) -> Any:
    module.name_or_path = module.config.name_or_path = str(files)
    module.bicam_files = files
    return module
