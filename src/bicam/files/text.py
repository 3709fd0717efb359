"""Text files, in the encodings that editors and spreadsheets save."""

import json
import os
from pathlib import Path
from typing import Any, TypeGuard

from bicam.errors import BicamError, failing_as

PathLike = str | os.PathLike[str]


def is_path(value: Any) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def read_text(path: PathLike) -> str:
    from charset_normalizer import from_bytes

    with failing_as(f"cannot read {path}", OSError):
        content = Path(path).read_bytes()
    # With no sample to judge as prose, the first encoding that fits wins. Judged, a short list of
    # names is often refused, and UTF-8 with a symbol in it is taken for Windows-1252.
    found = from_bytes(
        content,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    if found is None:
        raise BicamError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252")
    return str(found)


def read_json(path: PathLike) -> Any:
    with failing_as(f"cannot read {path} as JSON", ValueError):
        return json.loads(read_text(path))


def to_json(content: Any) -> str:
    """NumPy's and torch's numbers are written as Python's are."""
    return json.dumps(content, default=_as_python)


def _as_python(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is no JSON value")
    return value.tolist()
