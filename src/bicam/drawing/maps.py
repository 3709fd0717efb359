"""Maps over their photos: red helps and blue hurts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from PIL import Image

from bicam import palette
from bicam.drawing.figures import FAINT, INK, PLAIN, Picture
from bicam.drawing.lettering import POINTS, shortened, width_of, wrapped
from bicam.drawing.passages import Passage, Typeset
from bicam.errors import BicamError, check_share
from bicam.images import Geometry

_WIDTH, _GAP, _ABOVE, _BELOW = 2.9, 0.16, 0.56, 0.46  # inches
_PER_LINE = 5
_TITLE, _SUBTITLE = FontProperties(size=11, weight="bold"), FontProperties(size=8.5)
_MARK, _NOTE = FontProperties(size=8), FontProperties(size=9)
_LEADING = 1.2
"""From one line of text to the next, in font sizes."""


class Panel(NamedTuple):
    values: np.ndarray
    geometry: Geometry
    title: str
    subtitle: str
    signed: bool = True
    limit: float | None = None
    of_value: bool = False
    """A value is raised or lowered, where a class is helped or hurt."""
    sides: tuple[str, str] | None = None
    """Other words for blue and for red."""
    photo: np.ndarray | None = None
    """Its photo, if that is not its row's."""


class Still(NamedTuple):
    """A picture with no map on it."""

    picture: np.ndarray
    title: str
    subtitle: str


class Row(NamedTuple):
    photo: np.ndarray
    title: str
    panels: Sequence[Panel | Still]


_Line = Sequence[Panel | Still | None]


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
    lines = [line for row in rows for line in _lines(row, columns, photos)]
    width = max(map(len, lines)) * (_WIDTH + _GAP) + _GAP
    text = Typeset(passage, _GAP, width) if passage else None
    footer = wrapped(note, _NOTE, width - 2 * _GAP) if note else []
    top = text.height if text else 0
    height = top + sum(_above(line) + _tall(line) + _BELOW for line in lines)
    height += 0.3 + _overflow(footer, _NOTE) if note else 0
    figure = Picture(figsize=(width, height), dpi=120)

    def axes(column: int, top: float, tall: float) -> Axes:
        left = _GAP + column * (_WIDTH + _GAP)
        box = left / width, 1 - (top + tall) / height, _WIDTH / width, tall / height
        return figure.add_axes(box, anchor="S")

    if text:
        text.draw(figure)
    for line in lines:
        top, tall = top + _above(line), _tall(line)
        for column, cell in enumerate(line):
            if isinstance(cell, Still):
                _show(axes(column, top, tall), *cell)
            elif cell:
                draw_panel(axes(column, top, tall), _picture(cell), cell, style)
                _colour_bar(axes(column, top + tall + 0.07, 0.09), cell, style)
        top += tall + _BELOW
    figure.text(_GAP / width, 0.1 / height, "\n".join(footer), color=FAINT, font=_NOTE, **PLAIN)
    return figure


def _lines(row: Row, columns: int, with_photo: bool) -> Iterator[_Line]:
    """A row in lines of so many panels. Below its photo there is a gap."""
    cells = [
        cell._replace(photo=row.photo) if isinstance(cell, Panel) and cell.photo is None else cell
        for cell in row.panels
    ]
    lead: Still | None = Still(row.photo, "", row.title)
    for some in batched(cells, columns, strict=False):
        yield [lead, *some] if with_photo else some
        lead = None


def _picture(cell: Panel | Still) -> np.ndarray:
    picture = cell.picture if isinstance(cell, Still) else cell.photo
    assert picture is not None
    return picture


def _tall(line: _Line) -> float:
    shapes = [_picture(cell).shape for cell in line if cell]
    return _WIDTH * min(max(0.2, *(rows / cols for rows, cols, *_ in shapes)), 1.4)


def _above(line: _Line) -> float:
    """The inches that its titles need."""
    return _ABOVE + max(
        _overflow(wrapped(cell.title, _TITLE, _WIDTH), _TITLE)
        + _overflow(wrapped(cell.subtitle, _SUBTITLE, _WIDTH), _SUBTITLE)
        for cell in line
        if cell
    )


def _overflow(lines: list[str], font: FontProperties) -> float:
    """The inches that the lines after the first take."""
    return (len(lines) - 1) * _LEADING * font.get_size_in_points() / POINTS


def _show(axes: Axes, picture: np.ndarray, title: str, subtitle: str) -> None:
    axes.imshow(picture, extent=(0, picture.shape[1], picture.shape[0], 0))
    axes.set_axis_off()
    upper, lower = wrapped(title, _TITLE, _WIDTH), wrapped(subtitle, _SUBTITLE, _WIDTH)
    pad = 19 + POINTS * _overflow(lower, _SUBTITLE)
    axes.set_title("\n".join(upper), color=INK, font=_TITLE, pad=pad, **PLAIN)
    axes.annotate(
        "\n".join(lower),
        (0.5, 1),
        (0, 5),
        "axes fraction",
        "offset points",
        color=FAINT,
        font=_SUBTITLE,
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
    strength = np.linspace(-1 if panel.signed else 0, 1, 129)[None]
    bar = style.tint(np.full_like(strength, palette.GREY[1]), strength, panel.signed)
    axes.imshow(bar, aspect="auto")
    axes.set_axis_off()
    look = {"transform": axes.transAxes, "va": "top", "color": FAINT, "font": _MARK, **PLAIN}
    for x, side, mark in zip((0, 0.5, 1), ("left", "center", "right"), _marks(panel), strict=True):
        axes.text(x, -0.5, mark, ha=side, **look)


def _marks(panel: Panel) -> tuple[str, str, str]:
    """What stands under a colour bar: left, in the middle and right."""
    floor, limit = _scale(panel)
    if not panel.signed:
        return f"{floor:.2g}", "", f"{limit:.2g}"
    blue, red = panel.sides or (("lowers", "raises") if panel.of_value else ("hurts", "helps"))
    low, high, room = f"\u2212{limit:.2g}", f"+{limit:.2g}", _WIDTH / 2 - 0.1
    left, right = f"{low} {blue}", f"{red} {high}"
    if max(width_of(left, _MARK), width_of(right, _MARK)) > room:
        left = f"{low}\n{shortened(blue, _MARK, room)}"
        right = f"{high}\n{shortened(red, _MARK, room)}"
    return left, "0", right
