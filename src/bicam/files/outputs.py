"""Files that a user names. One replaces only an earlier output of its own kind."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from bicam.errors import BicamError, check_choice, failing_as
from bicam.files.kinds import kind_of
from bicam.files.text import PathLike, is_path
from bicam.files.writing import check_writable, write_bytes

_USUAL_KINDS = {".csv": "table", ".json": "table", ".safetensors": "explanation"}


def mark(kind: str) -> str:
    """What a picture's metadata names as its software, for `kind_of` to find."""
    return f"bicam {kind}"


def check_output(path: PathLike, inputs: Iterable[Any] = (), kind: str | None = None) -> None:
    """Refuse, before any long work, a file that cannot or must not be written.

    A folder among the `inputs` protects the files below it. With no `kind`, the extension says
    whether it is a table, an explanation or a figure.
    """
    path = Path(path)
    check_writable(path)
    kind = kind or _USUAL_KINDS.get(path.suffix.lower(), "figure")
    with failing_as(f"cannot write {path}", OSError):
        if not path.exists():
            return
        for source in filter(os.path.exists, filter(is_path, inputs)):
            if path.samefile(source) or Path(source).resolve() in path.resolve().parents:
                raise BicamError(f"cannot write {path}: it is one of the inputs")
        if path.stat().st_size and kind_of(path) != kind:
            raise BicamError(
                f"cannot write {path}: it exists, and is no {kind} that bicam wrote; remove it or "
                "choose another name"
            )


def save_output(path: PathLike, kind: str, content: bytes, inputs: Iterable[Any] = ()) -> None:
    """`content` must say that it is of this kind, or it cannot be replaced in its turn."""
    check_output(path, inputs, kind)
    write_bytes(path, content)


def unused_path(folder: Path, stem: str, suffix: str) -> Path:
    """`folder/stem.suffix`, numbered if that name is taken."""
    names = (f"{stem}{suffix}" if n == 1 else f"{stem}-{n}{suffix}" for n in count(1))
    return next(folder / name for name in names if not os.path.lexists(folder / name))


def records_format(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    check_choice(f"the extension of {path}", suffix, (".csv", ".json"))
    return suffix


def save_records(path: PathLike, records: Sequence[Mapping[str, Any]]) -> None:
    """A table as JSON, or as CSV in which no text can start a spreadsheet formula.

    List its columns in `kinds.py`, so that the next run may replace it.
    """
    if records_format(path) == ".json":
        return save_output(path, "table", json.dumps(records, indent=1).encode())
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in records for key in row)))
    writer.writeheader()
    for row in records:
        risky = [
            k for k, v in row.items() if isinstance(v, str) and v.startswith(tuple("=+-@\t\r"))
        ]
        writer.writerow({**row, **{key: f"'{row[key]}" for key in risky}})
    save_output(path, "table", text.getvalue().encode(errors="backslashreplace"))
