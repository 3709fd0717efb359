"""From explanations to the panels of a figure."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bicam import palette
from bicam.drawing import Panel, Passage, Row, Still, Style, draw_maps
from bicam.drawing.lettering import BETWEEN_FACTS
from bicam.errors import BicamError
from bicam.explanation import captions
from bicam.explanation.numbers import Numbers

LIMIT = 12


def plot(results: Sequence[Numbers], limit: int = LIMIT, style: Style | None = None) -> Figure:
    first = results[0]
    if any(len(result) != len(first) for result in results):
        raise BicamError("explanations drawn side by side must be of the same images")
    if first.answer:
        return _plot_answer(results, limit, style)
    if first.holds_pairs:
        return plot_pairs(results, limit // 2, style)
    notes = []
    if len(first) > limit:
        notes.append(f"The first {limit} of {len(first)} images.")
    if (count := first.values.shape[1]) > limit:
        if first.readout.shows_values:
            notes.append(f"The first {limit} of {count} values.")
        else:
            notes.append(f"The {limit} most probable of {count} classes.")
    rows = []
    for image in range(min(limit, len(first))):
        each = [panels(result[image], limit, named=len(results) > 1) for result in results]
        title = file_name(first, image)
        if len(results) > 1 and len({len(group) for group in each}) == 1:
            rows += [Row(first.photos[image], title, group) for group in zip(*each, strict=True)]
        else:
            rows.append(Row(first.photos[image], title, [p for group in each for p in group]))
    return draw_maps(rows, " ".join(notes), style=style)


def plot_pairs(results: Sequence[Numbers], limit: int, style: Style | None = None) -> Figure:
    """A line for each pair: the query and its map, and then the match and its map."""
    rows, count, named = [], len(results[0]) // 2, len(results) > 1
    for pair in range(min(limit, count)):
        for result in results:
            query, match = result[2 * pair], result[2 * pair + 1]
            cells: list[Panel | Still] = [
                panel(query, 0, named),
                Still(match.photos[0], "", file_name(match)),
                panel(match, 0, named)._replace(photo=match.photos[0]),
            ]
            rows.append(Row(query.photos[0], file_name(query), cells))
    note = f"The first {limit} of {count} pairs." if count > limit else ""
    return draw_maps(rows, note, style=style)


def file_name(result: Numbers, image: int = 0) -> str:
    return Path(result.sources[image] or "").name


def _plot_answer(results: Sequence[Numbers], limit: int, style: Style | None) -> Figure:
    """The words that the user chose or, of a whole answer, those that depend on the photo."""
    first, answer = results[0], results[0].answer
    assert answer is not None
    if any(result.text != first.text for result in results):
        raise BicamError("explanations drawn side by side must be of the same answer")
    rows, note = [], ""
    for result in results:
        words = result.classes[0].tolist()
        is_whole = len(words) == len(answer.spans)
        shown = answer.most_dependent(words, limit) if is_whole else words[:limit]
        if len(shown) < len(words):
            which = "that depend most on the photo" if is_whole else "that were chosen first"
            note = f"Of {len(words)} words, those {which}."
        each = [panel(result, words.index(word), named=len(results) > 1) for word in shown]
        rows.append(Row(first.photos[0], file_name(first), each))
    pieces = [
        (text, None if word is None else answer.dependence[word] / palette.DEPENDENCE)
        for text, word in answer.pieces()
    ]
    key = "Red words are likelier with the photo than without it, and blue ones less likely."
    return draw_maps(rows, note, style=style, passage=Passage(answer.question, pieces, key))


def panels(result: Numbers, limit: int = LIMIT, named: bool = False) -> list[Panel]:
    """A panel for each class of one image's explanation."""
    count = result.values.shape[1]
    shown = list(range(min(count, limit)))
    if count > limit and not result.readout.shows_values:
        shown = result.probabilities[0, result.classes[0]].topk(limit).indices.tolist()
    return [panel(result, index, named) for index in shown]


def panel(result: Numbers, index: int, named: bool = False) -> Panel:
    """One map of one image's explanation."""
    return Panel(
        result.values[0, index].numpy(),
        result.geometry[0],
        captions.title(result, index),
        BETWEEN_FACTS.join(captions.facts_of(result, index, named)),
        result.signed,
        of_value=result.readout.shows_values,
        sides=captions.sides(result, index),
    )
