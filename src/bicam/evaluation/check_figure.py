"""The figure of a `Check`."""

from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bicam.drawing import Row, Still, draw_maps
from bicam.evaluation.checking import Check, removed_cells
from bicam.explanation.plotting import LIMIT, panel
from bicam.images import Geometry

_GREY = 128
_SIDE = 448


def plot_checks(checks: Sequence[Check], limit: int = LIMIT) -> Figure:
    maps = (
        (check, image, index)
        for check in checks
        for image, index in product(*map(range, check.before.shape))
    )
    named = len({check.explanation.method for check in checks}) > 1
    rows = [_row(*each, named) for each in islice(maps, limit)]
    total = sum(check.before.numel() for check in checks)
    note = "The random figure is the mean of three draws, of which one is shown."
    if total > limit:
        note += f" The first {limit} of {total} maps."
    return draw_maps(rows, note)


def _row(check: Check, image: int, index: int, named: bool) -> Row:
    one = check.explanation[image]
    before, *after = check.numbers(image, index)
    changes = [f"{before} becomes {number}" for number in after]
    if not check.beats_random[image, index]:
        changes[0] += ": no more than random"
    titles = [f"Without {part} {check.share:.0%}" for part in ("reddest", "bluest", "a random")]
    removed = removed_cells(one.values[0, index], check.share, check.seed)[:3].numpy()
    stills = [
        Still(_without(one.photos[0], one.geometry[0], cells), title, change)
        for cells, title, change in zip(removed, titles, changes, strict=True)
    ]
    return Row(one.photos[0], Path(one.sources[0] or "").name, [panel(one, index, named), *stills])


def _without(photo: np.ndarray, geometry: Geometry, cells: np.ndarray) -> np.ndarray:
    down, across = geometry.cells((_SIDE, _SIDE), cells.shape)
    in_view = cells[down][:, across].astype(np.float32)
    gone = Geometry(geometry.size, geometry.view).project(in_view, photo.shape[:2]) > 0.5
    return np.where(gone[..., None], np.uint8(_GREY), photo)
