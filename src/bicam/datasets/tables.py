"""Lists of images, class maps, and matching a dataset's classes to a model's."""

import os
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bicam.errors import BicamError
from bicam.files import PathLike, is_path, read_json
from bicam.files.tables import read_table, title, whole_number
from bicam.labels import Labels, labels_for

ClassMap = PathLike | Mapping[str, Any] | None


def how_to_match(labels: Labels) -> str:
    """What to do about a name in the data that is none of these."""
    if labels.names == labels_for(None, len(labels.names)).names:
        return "give --labels (in Python, load(labels=...)), as the model's classes have no names"
    return "give --class-map a CSV with the columns name,class (in Python, class_map={name: class})"


def read_image_list(path: PathLike, column: str = "label") -> dict[Path, str | None]:
    """From the columns `path` and, optionally, `column`. Paths are relative to the file."""
    folder = Path(path).resolve().parent
    images: dict[Path, str | None] = {}
    for line, (name, label) in read_table(path, "path", optional=(title(column),)):
        if not name:
            raise BicamError(f"line {line} of {path} has no path")
        if "\\" in name and not os.path.lexists(os.path.join(folder, name)):
            name = name.replace("\\", "/")
        if images.setdefault(folder / name, label or None) != (label or None):
            raise BicamError(f"line {line} of {path} gives {name} a second label")
    return images


def read_class_map(class_map: ClassMap) -> dict[str, Any]:
    """From a mapping, a JSON file of one, or a table with the columns `name` and `class`."""
    if not is_path(class_map):
        return {str(name): wanted for name, wanted in dict(class_map or {}).items()}  # type: ignore[arg-type]
    if str(class_map).lower().endswith(".json"):
        content = read_json(class_map)
        if not isinstance(content, dict) or any(
            isinstance(wanted, list | dict) for wanted in content.values()
        ):
            raise BicamError(f'{class_map} must map names to classes, as in {{"kitty": "cat"}}')
        return content
    found: dict[str, Any] = {}
    for line, (name, wanted) in read_table(class_map, "name", "class"):
        if not name or not wanted:
            raise BicamError(f"line {line} of {class_map} needs both a name and a class")
        if found.setdefault(name, wanted) != wanted:
            raise BicamError(f"line {line} of {class_map} gives {name} a second class")
    return found


def spelling(name: str) -> str:
    """The same for `1` and `1.0`, and for an accent as it is typed and as macOS stores it."""
    number = whole_number(name)
    return unicodedata.normalize("NFC", name) if number is None else str(number)


def mapped_classes(names: Iterable[str], labels: Labels, class_map: ClassMap) -> dict[str, int]:
    """The classes that the map gives to some of `names`, which are all that the data has.

    A row for another name is an error, unless the map leaves none of `names` out: then no row can
    have been meant for one of them, and the data is a subset of what the map is for.
    """
    given, names = read_class_map(class_map), list(names)
    try:
        classes = labels.find_column(given.values())
    except BicamError as error:
        raise BicamError(f"in the class map, {error}") from None
    alike = {spelling(row): row for row in given}
    rows = {name: name if name in given else alike.get(spelling(name)) for name in names}
    used = set(rows.values())
    unused = [row for row in given if row not in used]
    if unused and (None in used or not names):
        raise BicamError(
            f"the class map's row {unused[0]!r} matches no folder, label or class of the data: "
            "correct it or remove it"
        )
    return {name: classes[given[row]] for name, row in rows.items() if row is not None}


def match_classes(
    names: Iterable[str], labels: Labels, class_map: ClassMap, among: Iterable[str] = ()
) -> dict[str, int]:
    """Each name's class in the model, by label or WordNet id and never by position.

    If only some of a dataset's classes are wanted, `among` has them all.
    """
    names = list(names)
    mapped = mapped_classes([*names, *among], labels, class_map)
    return {name: mapped[name] if name in mapped else _named(name, labels) for name in names}


def _named(name: str, labels: Labels) -> int:
    if len(found := labels.matches(name)) != 1:
        count = "several" if found else "none"
        raise BicamError(f"{name!r} names {count} of the model's classes: {how_to_match(labels)}")
    return found[0]
