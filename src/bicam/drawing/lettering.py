"""Measuring text, and breaking it into lines that fit."""

import warnings
from functools import lru_cache

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from bicam.drawing.figures import MISSING_GLYPH
from bicam.errors import printable

POINTS = 72
"""In an inch."""
BETWEEN_FACTS = "  ·  "
_MOST_LINES = 3
_MOST_KEPT = 48
"""Words or characters, of a line that is shortened."""


@lru_cache(maxsize=1024)
def width_of(text: str, font: FontProperties) -> float:
    """In inches."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING_GLYPH)
        return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / POINTS


def shortened(text: str, font: FontProperties, inches: float) -> str:
    """Without its middle if it is too wide, since a prompt's noun is often its last word."""
    if width_of(text, font) <= inches:
        return text
    for parts, joint in ((text.split(" "), " "), (list(text), "")):  # Whole words, if any fit.
        for kept in range(min(len(parts) - 1, _MOST_KEPT), 1, -1):
            start = kept // 2
            shown = joint.join([*parts[:start], "…", *parts[start - kept :]])
            if width_of(shown, font) <= inches:
                return shown
    return "…"


def wrapped(text: str, font: FontProperties, inches: float) -> list[str]:
    """Each of its lines as at most three that fit. A list of facts breaks between them."""
    lines = []
    for line in map(printable, text.split("\n")):
        if width_of(line, font) <= inches:
            lines.append(line)
            continue
        joint = BETWEEN_FACTS if BETWEEN_FACTS in line else " "
        first, *rest = line.split(joint)
        own = [first]
        for part in rest:
            longer = own[-1] + joint + part
            if len(own) == _MOST_LINES or width_of(longer, font) <= inches:
                own[-1] = longer
            else:
                own.append(part)
        lines += [shortened(each, font, inches) for each in own]
    return lines
