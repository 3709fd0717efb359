"""Writing files whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bicam.errors import BicamError, failing_as
from bicam.files.text import PathLike

PARTIAL = ".partial"


def check_writable(path: Path) -> None:
    with failing_as(f"cannot write {path}", OSError):
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise BicamError(f"cannot write {path}: {folder} is not a writable folder")
        if path.exists() and not path.is_file():
            raise BicamError(f"cannot write {path}: it exists and is not a file")


@contextmanager
def writing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds.

    It replaces any file, so a path that a user named goes through `check_output` first.
    """
    check_writable(Path(path))
    final = Path(path).resolve()
    scratch = final.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    with failing_as(f"cannot write {path}", OSError):
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(final)
        finally:
            scratch.unlink(missing_ok=True)


def write_bytes(path: PathLike, content: bytes) -> None:
    with writing(path) as scratch:
        scratch.write_bytes(content)


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Make a folder and keep other bicam processes out of it. A killed one lets go at once."""
    from filelock import FileLock, Timeout

    with failing_as(f"cannot write to {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise BicamError(f"another process is writing to {folder}") from None
    with held:
        yield
