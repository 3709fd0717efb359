"""Figures that belong to no window, and writing them."""

import io
import warnings
from pathlib import Path
from typing import Any, final

from matplotlib.figure import Figure
from PIL import ExifTags, Image

from bicam.errors import check_choice
from bicam.files import PathLike, is_path, mark, save_output

FORMATS = ("png", "jpg", "jpeg", "webp", "pdf", "svg")
INK, FAINT = "#1c2026", "#667080"
MISSING_GLYPH = "Glyph .* missing from"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text options under which a user's `$` stays a dollar sign."""


@final
class Picture(Figure):
    """A figure that shows itself in a notebook with no pyplot state to clean up."""

    def _repr_png_(self) -> bytes:
        return encode(self, "png")

    def savefig(self, fname: Any, **options: Any) -> None:
        """Matplotlib's own, with the mark that lets a command replace the file."""
        suffix = Path(fname).suffix if is_path(fname) else ""
        kind = (options.get("format") or suffix.removeprefix(".")).lower()
        if kind in FORMATS:
            for name, entries in _marked(kind).items():
                options[name] = entries | (options.get(name) or {})
        super().savefig(fname, **options)


def encode(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING_GLYPH)
        figure.savefig(buffer, format=kind, facecolor="white", **_marked(kind))
    return buffer.getvalue()


def _marked(kind: str) -> dict[str, Any]:
    """The options that name bicam as a file's maker, so that a later figure may replace it."""
    if kind in ("png", "pdf", "svg"):
        return {"metadata": {"Software" if kind == "png" else "Creator": mark("figure")}}
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = mark("figure")
    return {"pil_kwargs": {"exif": exif.tobytes()}}


def figure_format(path: PathLike) -> str:
    kind = Path(path).suffix.lower().removeprefix(".")
    check_choice(f"the extension of {path}", kind, FORMATS)
    return kind


def save_figure(figure: Figure, path: PathLike) -> None:
    save_output(path, "figure", encode(figure, figure_format(path)))
