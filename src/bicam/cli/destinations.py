"""The name and the kind of the file that a command writes."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from bicam.files import PathLike, check_output, unused_path

FIGURE, EXPLANATION, REPORT = "figure", "explanation", "report"
_KINDS = {".safetensors": EXPLANATION, ".html": REPORT, ".htm": REPORT}


def named_after(photo: PathLike | None, folder: Path = Path(), ending: str = "bicam") -> Path:
    """`folder/PHOTO-ENDING.png`, numbered if that name is taken."""
    return unused_path(folder, f"{Path(photo or '').stem[:80]}-{ending}", ".png")


def checked_kind(path: Path, inputs: Iterable[Any], others: Collection[str]) -> str:
    """A figure or, by its extension, one of the `others`. Refuses what must not be written."""
    from bicam.drawing import figure_format

    kind = _KINDS.get(path.suffix.lower(), FIGURE)
    if kind not in others:
        figure_format(path)
    check_output(path, inputs, kind)
    return kind


def check_folder(folder: Path) -> None:
    """Refuse, before any long work, one in which no picture can be written."""
    check_output(named_after(None, folder))
