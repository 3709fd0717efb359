"""Figures that belong to no window, and writing them."""

import io
import warnings
from pathlib import Path
from typing import Any, final

from matplotlib.figure import Figure

from bicam.errors import check_choice
from bicam.files import PathLike, write_bytes

FORMATS = ("png", "jpg", "jpeg", "webp", "pdf", "svg")
INK, FAINT = "#1c2026", "#667080"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text options under which a user's `$` stays a dollar sign."""


@final
class Picture(Figure):
    """A figure that shows itself in a notebook with no pyplot state to clean up."""

    def _repr_png_(self) -> bytes:
        return encode(self, "png")


def encode(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format=kind, facecolor="white")
    return buffer.getvalue()


def figure_format(path: PathLike) -> str:
    kind = Path(path).suffix.lower().removeprefix(".")
    check_choice(f"the extension of {path}", kind, FORMATS)
    return kind


def save_figure(figure: Figure, path: PathLike) -> None:
    write_bytes(path, encode(figure, figure_format(path)))
