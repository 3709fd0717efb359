"""A text at the top of a figure, with a colour behind some of its words."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, final

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle

from bicam import palette
from bicam.drawing.figures import FAINT, INK, PLAIN
from bicam.drawing.lettering import POINTS, width_of
from bicam.errors import printable

_MOST_LINES = 30


class Passage(NamedTuple):
    title: str
    pieces: Sequence[tuple[str, float | None]]
    """The text, in parts that have a strength from -1 (blue) to 1 (red), or no colour."""
    note: str


class _Run(NamedTuple):
    """In inches from the figure's top left corner."""

    left: float
    top: float
    width: float
    height: float
    text: str
    strength: float | None
    look: dict[str, Any]


@final
class Typeset:
    """A passage in lines that fit a figure of this width, in inches."""

    def __init__(self, passage: Passage, margin: float, width: float) -> None:
        self._margin, self._width = margin, width
        self._runs: list[_Run] = []
        self.height = 0.12
        self._add([(passage.title, None)], FontProperties(size=12, weight="bold"), INK)
        self._add(passage.pieces, FontProperties(size=14), INK)
        self._add([(passage.note, None)], FontProperties(size=9), FAINT)

    def _add(
        self, pieces: Sequence[tuple[str, float | None]], font: FontProperties, colour: str
    ) -> None:
        left, lines, tall = self._margin, 1, 1.7 * font.get_size_in_points() / POINTS
        for text, strength in _breakable(pieces):
            wide = width_of(text, font)
            hangs = strength is None and len(text) == 1  # A space or a comma starts no line.
            if text == "\n" or (left + wide > self._width - self._margin and not hangs):
                if lines == _MOST_LINES:
                    break
                left, lines, self.height = self._margin, lines + 1, self.height + tall
            if text != "\n":
                look = {"font": font, "color": colour}
                self._runs.append(_Run(left, self.height, wide, tall, text, strength, look))
                left += wide
        self.height += tall

    def draw(self, figure: Figure) -> None:
        inches: dict[str, Any] = {"transform": figure.dpi_scale_trans}
        for run in self._runs:
            bottom = figure.get_figheight() - run.top - run.height
            if run.strength is not None:
                colour = palette.HELPS if run.strength > 0 else palette.HURTS
                fill = (*(level / 255 for level in colour), 0.6 * min(abs(run.strength), 1))
                corner, size = (
                    (run.left - 0.02, bottom + 0.03),
                    (run.width + 0.04, run.height - 0.06),
                )
                figure.add_artist(Rectangle(corner, *size, fc=fill, lw=0, **inches))
            baseline = bottom + 0.3 * run.height
            figure.text(run.left, baseline, run.text, **run.look, **inches, **PLAIN)


def _breakable(pieces: Sequence[tuple[str, float | None]]) -> Iterator[tuple[str, float | None]]:
    """Line breaks, spaces, and the text between them in lengths that fit any line."""
    for text, strength in pieces:
        for part in re.findall(r"\s+|\S{1,24}", text):
            gap = "\n" if "\n" in part else " "
            yield gap if part.isspace() else printable(part), strength
