"""From explanations to the panels of a figure."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from bicam.drawing import Panel, Row, draw_maps
from bicam.errors import BicamError
from bicam.labels import short

if TYPE_CHECKING:
    from bicam.explanation.result import Explanation

LIMIT = 12


def plot(results: Sequence["Explanation"], limit: int = LIMIT) -> Figure:
    first = results[0]
    if any(len(result) != len(first) for result in results):
        raise BicamError("explanations drawn side by side must be of the same images")
    notes = []
    if len(first) > limit:
        notes.append(f"The first {limit} of {len(first)} images.")
    if (classes := first.values.shape[1]) > limit:
        notes.append(f"The {limit} most probable of {classes} classes.")
    rows = []
    for image in range(min(limit, len(first))):
        each = [panels(result[image], limit, named=len(results) > 1) for result in results]
        title = Path(first.sources[image] or "").name
        if len(results) > 1 and len({len(group) for group in each}) == 1:
            rows += [Row(first.photos[image], title, group) for group in zip(*each, strict=True)]
        else:
            rows.append(Row(first.photos[image], title, [p for group in each for p in group]))
    return draw_maps(rows, " ".join(notes))


def panels(result: "Explanation", limit: int = LIMIT, named: bool = False) -> list[Panel]:
    """A panel for each class of one image's explanation."""
    chances, pnr = result.probabilities[0, result.classes[0]], result.pnr[0]
    shown = range(len(chances)) if len(chances) <= limit else chances.topk(limit).indices.tolist()
    found = []
    for index in shown:
        title = short(result.labels[0][index])
        if result.versus is not None:
            title = f"{short(title, 12)} vs {short(result.names[int(result.versus[0])], 12)}"
        facts = [result.method] * named + [f"p = {chances[index]:.3g}"]
        if result.signed:
            facts.append(f"PNR {pnr[index]:.3g}")
        values = result.values[0, index].numpy()
        found.append(Panel(values, result.geometry[0], title, "  ·  ".join(facts), result.signed))
    return found
