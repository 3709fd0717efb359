"""The words and numbers that go with a map."""

from bicam.errors import printable
from bicam.explanation.answer import times
from bicam.explanation.numbers import Numbers
from bicam.labels import Labels
from bicam.methods import METHODS

_ONE_LINE = 30
"""The characters of a title that a panel has room for."""


def method_name(result: Numbers) -> str:
    """With any settings that are not its defaults, as in "bicam+ (thorough)"."""
    if result.answer or result.method not in METHODS:
        return result.method
    settings = METHODS[result.method].changed(result.settings)
    changed = [name if value is True else f"{name}={value}" for name, value in settings.items()]
    return f"{result.method} ({', '.join(changed)})" if changed else result.method


def class_name(labels: Labels, column: int, width: int = 26) -> str:
    """With as many synonyms as fit. The first one, or a prompt, stays whole."""
    name = labels.names[column]
    first = name.split(", ")[0] if labels.synonyms else name
    return printable(labels.short(column, max(width, len(first))))


def rivals(one: Numbers, index: int) -> tuple[str, str]:
    """The names of the explained class and of `versus`, for one image's explanation."""
    assert one.versus is not None
    labels, own, other = one.readout.labels, int(one.classes[0, index]), int(one.versus[0])
    return class_name(labels, own, 12), class_name(labels, other, 12)


def title(one: Numbers, index: int) -> str:
    if one.versus is None:
        return class_name(one.readout.labels, int(one.classes[0, index]))
    own, other = rivals(one, index)
    gap = " " if len(f"{own} vs {other}") <= _ONE_LINE else "\n"
    return f"{own}{gap}vs {other}"


def facts_of(one: Numbers, index: int, named: bool) -> list[str]:
    """What stands under the title. If `named`, the method comes first."""
    column = int(one.classes[0, index])
    facts = [method_name(one)] if named else []
    if one.readout.shows_values:
        what = "value" if one.versus is None else "difference"
        facts.append(f"{what} {one.scores[0, index]:.4g}".replace(" -", " \u2212"))
    else:
        columns = [column] if one.versus is None else [column, int(one.versus[0])]
        facts.append("p = " + " vs ".join(f"{p:.3g}" for p in one.probabilities[0, columns]))
    if one.answer:
        facts.append(f"{times(one.answer.dependence[column])} with the photo")
    elif one.signed:
        facts.append(f"PNR {one.pnr[0, index]:.3g}")
    return facts


def sides(one: Numbers, index: int) -> tuple[str, str] | None:
    """What blue and red speak for, in a contrast of two classes."""
    if one.versus is None or one.readout.shows_values:
        return None
    own, other = (name.split(" ") for name in rivals(one, index))
    while min(len(own), len(other)) > 1 and own[0] == other[0]:  # As in "a photo of a".
        own, other = own[1:], other[1:]
    return f"for {' '.join(other)}", f"for {' '.join(own)}"
