"""Maps over their photos: red helps and blue hurts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from bicam import palette
from bicam.drawing.figures import FAINT, INK, PLAIN, Picture
from bicam.drawing.passages import Passage, Typeset
from bicam.errors import BicamError, check_share, printable
from bicam.images import Geometry

_WIDTH, _GAP, _ABOVE, _BELOW = 2.9, 0.16, 0.56, 0.46  # inches
_PER_LINE = 5


class Panel(NamedTuple):
    values: np.ndarray
    geometry: Geometry
    title: str
    subtitle: str
    signed: bool = True
    limit: float | None = None
    of_value: bool = False
    """A value is raised or lowered, where a class is helped or hurt."""


class Still(NamedTuple):
    """A picture with no map on it."""

    picture: np.ndarray
    title: str
    subtitle: str


class Row(NamedTuple):
    photo: np.ndarray
    title: str
    panels: Sequence[Panel | Still]


@dataclass(frozen=True)
class Style:
    """A Matplotlib colour map in place of red and blue, and the opacity of the strongest values."""

    cmap: str | Colormap | None = None
    opacity: float = palette.OPACITY

    def __post_init__(self) -> None:
        check_share("opacity", self.opacity)
        if not isinstance(self.cmap, Colormap | None) and self.cmap not in colormaps:
            raise BicamError(f"Matplotlib has no colour map {self.cmap!r}")

    def tint(self, grey: np.ndarray, strength: np.ndarray, signed: bool) -> np.ndarray:
        """Colour a grey picture by values in [-1, 1]."""
        strength = strength.clip(-1, 1)
        if self.cmap is None:
            warm = palette.HELPS if signed else palette.UNSIGNED
            colour = np.where(strength[..., None] >= 0, warm, palette.HURTS) / 255
        else:
            colour = colormaps.get_cmap(self.cmap)((strength + 1) / 2 if signed else strength)
        alpha = self.opacity * np.abs(strength)[..., None]
        return grey[..., None] * (1 - alpha) + colour[..., :3] * alpha


def draw_maps(
    rows: Sequence[Row],
    note: str = "",
    photos: bool = True,
    style: Style | None = None,
    passage: Passage | None = None,
) -> Figure:
    """Each row's photo, followed by its panels, under any passage."""
    style = style or Style()
    longest = max(len(row.panels) for row in rows)
    columns = math.ceil(longest / math.ceil(longest / _PER_LINE))
    lines = [(row, start) for row in rows for start in range(0, len(row.panels), columns)]
    shapes = [row.photo.shape[0] / row.photo.shape[1] for row, _ in lines]
    heights = [_WIDTH * min(max(shape, 0.2), 1.4) for shape in shapes]
    width = (columns + photos) * (_WIDTH + _GAP) + _GAP
    text = Typeset(passage, _GAP, width) if passage else None
    head = text.height if text else 0
    height = head + sum(heights) + len(lines) * (_ABOVE + _BELOW) + 0.25 * bool(note)
    figure = Picture(figsize=(width, height), dpi=120)

    def axes(column: int, top: float, tall: float) -> Axes:
        left = _GAP + column * (_WIDTH + _GAP)
        return figure.add_axes(
            (left / width, 1 - (top + tall) / height, _WIDTH / width, tall / height)
        )

    if text:
        text.draw(figure)
    top = head + _ABOVE
    for (row, start), tall in zip(lines, heights, strict=True):
        if photos and start == 0:
            _show(axes(0, top, tall), row.photo, "", row.title)
        for column, panel in enumerate(row.panels[start : start + columns], photos):
            if isinstance(panel, Still):
                _show(axes(column, top, tall), *panel)
                continue
            draw_panel(axes(column, top, tall), row.photo, panel, style)
            _colour_bar(axes(column, top + tall + 0.07, 0.09), panel, style)
        top += tall + _ABOVE + _BELOW
    figure.text(_GAP / width, 0.1 / height, note, color=FAINT, size=9, **PLAIN)
    return figure


def _show(axes: Axes, picture: np.ndarray, title: str, subtitle: str) -> None:
    axes.imshow(picture, extent=(0, picture.shape[1], picture.shape[0], 0))
    axes.set_axis_off()
    subtitle = subtitle if len(subtitle) <= 46 else f"…{subtitle[-40:]}"
    axes.set_title(printable(title), color=INK, size=11, weight="bold", pad=19, **PLAIN)
    axes.annotate(
        printable(subtitle),
        (0.5, 1),
        (0, 5),
        "axes fraction",
        "offset points",
        color=FAINT,
        size=8.5,
        ha="center",
        **PLAIN,
    )


def _scale(panel: Panel) -> tuple[float, float]:
    """The values that get no colour and full colour.

    Some unsigned maps sit on a large constant, so their scale starts at their minimum.
    """
    limit, lowest = panel.limit or palette.colour_limit(panel.values), float(panel.values.min())
    return 0.0 if panel.signed or lowest >= limit else lowest, limit


def _tinted(photo: np.ndarray, panel: Panel, style: Style) -> np.ndarray:
    (black, white), (floor, limit) = palette.GREY, _scale(panel)
    grey = black + (white - black) * (photo @ np.array([0.299, 0.587, 0.114]) / 255)
    strength = panel.geometry.project((panel.values - floor) / (limit - floor), photo.shape[:2])
    return style.tint(grey, strength, panel.signed)


def overlay(photo: np.ndarray, panel: Panel, style: Style) -> Image.Image:
    """The map over its photo, at the photo's own size. What the model never saw is hatched."""
    picture = _tinted(photo, panel, style)
    unseen = panel.geometry.project(np.ones((1, 1), np.float32), photo.shape[:2]) == 0
    on_a_line = np.indices(unseen.shape).sum(0) % 8 == 0
    picture[unseen] = 0.45 * picture[unseen] + 0.55 * np.where(on_a_line, 0.4, 1)[unseen, None]
    image = Image.fromarray((255 * picture).round().astype(np.uint8))
    return image.resize(panel.geometry.size[::-1], Image.Resampling.BICUBIC)


def draw_panel(axes: Axes, photo: np.ndarray, panel: Panel, style: Style) -> None:
    height, width = photo.shape[:2]
    _show(axes, _tinted(photo, panel, style), panel.title, panel.subtitle)
    scale = np.divide((height, width), panel.geometry.size)
    top, left, tall, wide = np.multiply(panel.geometry.seen, np.tile(scale, 2))
    unseen = [
        (0, 0, width, top),
        (0, top + tall, width, height - top - tall),
        (0, top, left, tall),
        (left + wide, top, width - left - wide, tall),
    ]
    for x, y, across, down in unseen:
        if min(across, down) > 0.5:
            look = {"fc": (1, 1, 1, 0.55), "ec": (0.4, 0.4, 0.4, 0.5), "hatch": "////", "lw": 0}
            axes.add_patch(Rectangle((x, y), across, down, **look))  # type: ignore[arg-type]


def _colour_bar(axes: Axes, panel: Panel, style: Style) -> None:
    (floor, limit), signed = _scale(panel), panel.signed
    down, up = ("lowers", "raises") if panel.of_value else ("hurts", "helps")
    strength = np.linspace(-signed, 1, 129)[None]
    bar = style.tint(np.full_like(strength, palette.GREY[1]), strength, signed)
    axes.imshow(bar, aspect="auto")
    axes.set_axis_off()
    marks = (
        [f"\u2212{limit:.2g} {down}", "0", f"{up} +{limit:.2g}"]
        if signed
        else [f"{floor:.2g}", "", f"{limit:.2g}"]
    )
    for x, side, mark in zip((0, 0.5, 1), ("left", "center", "right"), marks, strict=True):
        axes.text(x, -0.5, mark, transform=axes.transAxes, ha=side, va="top", color=FAINT, size=8)
