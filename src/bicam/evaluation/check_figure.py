"""The figure of a `Check`."""

from collections.abc import Sequence
from itertools import islice, product

import numpy as np
from matplotlib.figure import Figure

from bicam.drawing import Row, Still, draw_maps
from bicam.evaluation.checking import Check, removed_cells
from bicam.explanation.captions import method_name
from bicam.explanation.plotting import LIMIT, file_name, panel
from bicam.images import Geometry

_GREY = 128
_SIDE = 448


def plot_checks(checks: Sequence[Check], limit: int = LIMIT) -> Figure:
    maps = (
        (check, image, index)
        for check in checks
        for image, index in product(*map(range, check.before.shape))
    )
    shown = list(islice(maps, limit))
    named = len({method_name(check.explanation) for check in checks}) > 1
    notes = ["The random figure is the mean of three draws, of which one is shown."]
    if (total := sum(check.before.numel() for check in checks)) > limit:
        notes[0] += f" The first {limit} of {total} maps."
    subjects = {check.subject(image, index) for check, image, index in shown}
    if len(subjects) > 1:
        subjects = {"the probability of the first class, with the second as the only other choice"}
    notes += [f"Of the two: {subject}." for subject in subjects if subject]
    return draw_maps([_row(*each, named) for each in shown], "\n".join(notes))


def _row(check: Check, image: int, index: int, named: bool) -> Row:
    one = check.explanation[image]
    before, *after = check.numbers(image, index)
    lead = "of the two, " if check.subject(image, index) else ""
    changes = [f"{lead}{before} becomes {number}" for number in after]
    if doubt := check.doubt(image, index):
        changes[0] += f": {doubt}"
    titles = [f"Without {part} {check.share:.0%}" for part in ("reddest", "bluest", "a random")]
    removed = removed_cells(one.values[0, index], check.share, check.seed)[:3].numpy()
    stills = [
        Still(_without(one.photos[0], one.geometry[0], cells), title, change)
        for cells, title, change in zip(removed, titles, changes, strict=True)
    ]
    return Row(one.photos[0], file_name(one), [panel(one, index, named), *stills])


def _without(photo: np.ndarray, geometry: Geometry, cells: np.ndarray) -> np.ndarray:
    down, across = geometry.cells((_SIDE, _SIDE), cells.shape)
    in_view = cells[down][:, across].astype(np.float32)
    gone = Geometry(geometry.size, geometry.view).project(in_view, photo.shape[:2]) > 0.5
    return np.where(gone[..., None], np.uint8(_GREY), photo)
