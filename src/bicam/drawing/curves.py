"""Line charts: removal curves and ROC curves."""

from collections.abc import Collection, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from bicam.drawing.figures import FAINT, INK, Picture


class Chart(NamedTuple):
    title: str
    x: str
    y: str
    lines: Mapping[str, tuple[np.ndarray, np.ndarray]]


def draw_curves(charts: Sequence[Chart], dashed: Collection[str] = ()) -> Figure:
    """Charts side by side with one legend. The first line is stressed, and controls are grey."""
    figure = Picture(figsize=(3.9 * len(charts) + 2.4, 3.7), dpi=110, layout="constrained")
    tones = [colormaps["tab20"](i) for i in (6, 0, 2, 4, 8, 10, 12, 16, 18, 1, 3, 5, 7, 9)]
    for axes, chart in zip(figure.subplots(1, len(charts), squeeze=False)[0], charts, strict=True):
        colours, dashes = cycle(tones), cycle(("--", ":", "-."))
        for number, (name, (x, y)) in enumerate(chart.lines.items()):
            style = (
                {"color": FAINT, "ls": next(dashes)} if name in dashed else {"color": next(colours)}
            )
            axes.plot(
                x, y, label=name, lw=1.3 if number else 2.4, zorder=2 if number else 3, **style
            )
        axes.set_title(chart.title, color=INK, size=10)
        axes.set(xlabel=chart.x, ylabel=chart.y)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=8.5
    )
    return figure
