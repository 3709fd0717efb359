"""Reading text, and writing files whole or not at all."""

import csv
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from bicam.errors import BicamError, check_choice, failing_as

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


def is_path(value: Any) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def read_text(path: PathLike) -> str:
    with failing_as(f"cannot read {path} as UTF-8 text", OSError, UnicodeError):
        return Path(path).read_text(encoding="utf-8-sig")


def check_output(path: PathLike, inputs: Iterable[Any] = ()) -> None:
    """Refuse, before any long work, a file that cannot or must not be written.

    A folder among the `inputs` protects the files below it.
    """
    path = Path(path)
    with failing_as(f"cannot write {path}", OSError):
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise BicamError(f"cannot write {path}: {folder} is not a writable folder")
        if not path.exists():
            return
        if not path.is_file():
            raise BicamError(f"cannot write {path}: it exists and is not a file")
        for source in filter(os.path.exists, filter(is_path, inputs)):
            if path.samefile(source) or Path(source).resolve() in path.resolve().parents:
                raise BicamError(f"cannot write {path}: it is one of the inputs")


def unused_path(folder: Path, stem: str, suffix: str) -> Path:
    """`folder/stem.suffix`, numbered if that name is taken."""
    names = (f"{stem}{suffix}" if n == 1 else f"{stem}-{n}{suffix}" for n in count(1))
    return next(folder / name for name in names if not os.path.lexists(folder / name))


@contextmanager
def writing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds."""
    check_output(path)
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


def records_format(path: PathLike) -> str:
    check_choice(f"the extension of {path}", suffix := Path(path).suffix.lower(), (".csv", ".json"))
    return suffix


def save_records(path: PathLike, records: Sequence[Mapping[str, Any]]) -> None:
    """A table as JSON, or as CSV in which no text can start a spreadsheet formula."""
    if records_format(path) == ".json":
        return write_bytes(path, json.dumps(records, indent=1).encode())
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in records for key in row)))
    writer.writeheader()
    for row in records:
        risky = [
            k for k, v in row.items() if isinstance(v, str) and v.startswith(tuple("=+-@\t\r"))
        ]
        writer.writerow({**row, **{key: f"'{row[key]}" for key in risky}})
    write_bytes(path, text.getvalue().encode(errors="backslashreplace"))


def stamp(kind: str, version: int, fields: Mapping[str, Any]) -> str:
    """JSON that says which stored format it is."""
    return json.dumps({"format": f"bicam-{kind}", "version": version, **fields})


def unstamp(text: str | bytes, kind: str, version: int, source: PathLike) -> dict[str, Any]:
    with failing_as(f"{source} is damaged", ValueError):
        fields = json.loads(text)
    if not isinstance(fields, dict) or fields.pop("format", None) != f"bicam-{kind}":
        raise BicamError(f"{source} is not a saved {kind}")
    if (found := fields.pop("version", None)) != version:
        raise BicamError(f"{source} has {kind} format {found}, not {version}: upgrade bicam")
    return fields


def save_tensors(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, "Tensor"], fields: dict[str, Any]
) -> None:
    from safetensors.torch import save

    own = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_bytes(path, save(own, {"bicam": stamp(kind, version, fields)}))


def load_tensors(
    path: PathLike, kind: str, version: int
) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    from safetensors import safe_open

    with failing_as(f"cannot read the {kind} {path}"), safe_open(path, "pt") as file:
        fields = unstamp((file.metadata() or {}).get("bicam", "{}"), kind, version, path)
        return {name: file.get_tensor(name).clone() for name in file.keys()}, fields  # noqa: SIM118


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
