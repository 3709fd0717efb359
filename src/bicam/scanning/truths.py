"""Each scanned image's true class or true value, from its folder or its label."""

import math
import re
from collections.abc import Sequence
from typing import Any

from bicam.datasets import match_classes, read_image_list
from bicam.datasets.truth import classes_by_folder, classes_by_label
from bicam.errors import BicamError
from bicam.labels import Labels
from bicam.scanning.sources import Collection, Described

_MISSING = (None, "NA", "N/A", "#N/A", "NULL")
"""As R, spreadsheets and databases write an empty cell."""
_NO_TRUTH = "correct it, or pass truth=False (--no-truth)"


def true_classes(
    collection: Collection,
    images: Sequence[Described],
    labels: Labels,
    is_named: bool,
    mapping: dict[str, Any],
) -> list[int | None]:
    """`is_named` says whether the model knows its classes' names."""
    if collection.place and collection.place.is_dir():
        paths: Any = [entry.image for entry in collection.entries]
        return list(classes_by_folder(paths, collection.place, labels, mapping).values())
    given = [_single(image) for image in images]
    if collection.place or any(isinstance(label, str) for label in given):
        texts: Any = {n: None if label is None else str(label) for n, label in enumerate(given)}
        return list(classes_by_label(texts, labels, mapping).values())
    # Hugging Face marks a missing label as -1.
    indices = [None if label is None or label == -1 else _index(label) for label in given]
    used, names = sorted({i for i in indices if i is not None}), collection.class_names
    if names and (mapping or (is_named and _goes_by_name(names, labels))):
        matched = match_classes([_name(i, names) for i in used], labels, mapping, names)
        classes = {i: matched[names[i]] for i in used}
    else:
        classes = {i: labels.find(mapping.get(str(i), i)) for i in used}
    return [None if index is None else classes[index] for index in indices]


def _name(index: int, names: list[str]) -> str:
    if not 0 <= index < len(names):
        raise BicamError(f"the label {index} is none of the dataset's {len(names)} classes")
    return names[index]


def _goes_by_name(names: list[str], labels: Labels) -> bool:
    """A dataset's numbers are the model's only if it has as many classes, under other names."""
    return len(names) != len(labels.names) or any(map(labels.matches, names))


def _single(image: Described) -> Any:
    label = image.label
    while isinstance(label, list | tuple) and len(label) == 1:
        label = label[0]
    if label is not None and not isinstance(label, str | int | float):
        raise BicamError(
            f"the label of image {image.key} is not one class or one number: pass truth=False"
        )
    return label


def _index(label: float) -> int:
    if not float(label).is_integer():
        raise BicamError(f'the label {label} is no class: for values, load with task="regression"')
    return int(label)


def true_values(
    collection: Collection, images: Sequence[Described], output: int, names: Sequence[str]
) -> list[float | None]:
    """For one of a regression's outputs. A list's column may be named after that output."""
    if collection.place and collection.place.is_file():
        for column in (names[output], "label", "value"):
            if any(cells := list(read_image_list(collection.place, column).values())):
                return _numbers(cells)
    rows = [image.label for image in images]
    has_all = [isinstance(row, list | tuple) and len(row) == len(names) for row in rows]
    if all(has_all):
        return _numbers([row[output] for row in rows])
    given = [_single(image) for image in images]
    if classes := collection.class_names:  # The third of the folders 18, 25 and 40 is not a 2.
        given = [None if label in (None, -1) else _name(_index(label), classes) for label in given]
    return _numbers(given)


def _numbers(cells: list[Any]) -> list[float | None]:
    with_commas = [cell for cell in cells if isinstance(cell, str) and "," in cell]
    if with_commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_commas):
        raise BicamError(
            f"the true value {with_commas[0]!r} may have a decimal comma or a thousands separator: "
            "save the numbers with a decimal point and no separator"
        )
    if with_commas and (dotted := [cell for cell in cells if "." in str(cell)]):
        raise BicamError(
            f"the true values have both commas and points ({with_commas[0]!r}, {dotted[0]!r}): "
            "save the numbers with a decimal point and no separator"
        )
    numbers = []
    for cell in cells:
        text = "nan" if cell in _MISSING else str(cell).replace(",", ".").replace("\u2212", "-")
        try:
            number = float(text)
        except ValueError:
            raise BicamError(f"the true value {cell!r} is not a number: {_NO_TRUTH}") from None
        numbers.append(number if math.isfinite(number) else None)
    return numbers


def are_values(images: Sequence[Described]) -> bool:
    """Whether the labels of a model with one output are numbers other than 0 and 1."""
    try:
        return not set(_numbers([_single(image) for image in images])) <= {None, 0, 1}
    except BicamError:
        return False
