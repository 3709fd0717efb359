"""CSV files of images and of classes, and matching a dataset's classes to a model's."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bicam.errors import BicamError, failing_as
from bicam.files import PathLike, is_path, read_text
from bicam.labels import Labels

ClassMap = PathLike | Mapping[str, Any] | None
HOW_TO_MAP = (
    "give --class-map a CSV with the columns name,class (in Python, class_map={name: class})"
)


def read_table(path: PathLike, *columns: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Line numbers and rows below the first line that names these columns, in any letter case."""
    text = read_text(path)
    for delimiter in ",;\t|":
        reader, header = (
            csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True),
            None,
        )
        with failing_as(f"cannot read {path}", csv.Error):
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                if header is None:
                    names = [cell.casefold() for cell in cells]
                    header = names if set(columns) <= set(names) else None
                elif any(cells[len(header) :]):
                    raise BicamError(
                        f"line {reader.line_num} of {path} has more cells than its header: quote "
                        f"any that hold {delimiter!r}"
                    )
                elif any(cells):
                    yield (
                        reader.line_num,
                        dict(zip(header, cells + [""] * len(header), strict=False)),
                    )
        if header is not None:
            return
    raise BicamError(f"{path} needs a header line with the columns {', '.join(columns)}")


def read_image_list(path: PathLike) -> dict[Path, str | None]:
    """From the columns `path` and, optionally, `label`. Paths are relative to the file."""
    images: dict[Path, str | None] = {}
    for line, row in read_table(path, "path"):
        if not row["path"]:
            raise BicamError(f"line {line} of {path} has no path")
        image, label = Path(path).resolve().parent / row["path"], row.get("label") or None
        if images.setdefault(image, label) != label:
            raise BicamError(f"line {line} of {path} gives {row['path']} a second label")
    return images


def read_class_map(class_map: ClassMap) -> dict[str, Any]:
    if not is_path(class_map):
        return dict(class_map or {})  # type: ignore[arg-type]
    found: dict[str, Any] = {}
    for line, row in read_table(class_map, "name", "class"):
        if found.setdefault(row["name"], row["class"]) != row["class"]:
            raise BicamError(f"line {line} of {class_map} gives {row['name']} a second class")
    return found


def match_classes(names: Iterable[str], labels: Labels, class_map: ClassMap) -> dict[str, int]:
    """Each name's class in the model, by label or WordNet id and never by position."""
    given, matched = read_class_map(class_map), {}
    for name in names:
        if name in given:
            matched[name] = labels.find(given[name])
            continue
        if len(found := labels.matches(name)) != 1:
            count = "several" if found else "none"
            raise BicamError(f"{name!r} names {count} of the model's classes: {HOW_TO_MAP}")
        matched[name] = found[0]
    return matched
