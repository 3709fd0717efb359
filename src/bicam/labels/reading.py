"""Class names in class order, from lists, mappings and files."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from bicam.errors import BicamError
from bicam.files import PathLike, is_path, read_json
from bicam.files.tables import DELIMITERS, Row, below, read_lines, split_rows, title, whole_number

# What a header calls its columns, the surest first. "label" and "class" may be either.
_NAME_TITLES = (
    *("name", "names", "classname", "labelname", "displayname", "categoryname"),
    *("label", "labels", "class", "classes", "category"),
)
_INDEX_TITLES = (
    *("index", "idx", "classindex", "classidx", "labelindex", "classid", "labelid"),
    *("id", "categoryid", "label", "class", "", "unnamed0"),
)
_TITLE_ROWS = 5
"""How far down a header may be. Further down, "class, category" is a class of WordNet."""
_NUMBERED = re.compile(r"\s*([0-9]+)(:\s*|[.)]?\s+)(\S.*)\s*")


class _Columns(NamedTuple):
    names: Sequence[Any]
    indices: Sequence[Any] | None = None


def read_labels(
    source: PathLike | Iterable[str] | Mapping[Any, Any], count: int | None = None
) -> tuple[str, ...]:
    """From a list, a mapping of index to name or of name to index, or a text or JSON file.

    Indices may have gaps only if the head's size is given as `count`. A class with no name is
    then called "class i".
    """
    if not is_path(source):
        return _in_order(_from_object(source), count, "the labels")
    what = f"the labels in {source}"
    if str(source).lower().endswith(".json"):
        return _in_order(_from_object(read_json(source), what), count, what)
    columns = _from_text(source)
    if columns.indices and _counts_from(1, columns.indices):  # As a spreadsheet numbers its rows.
        count = count or len(columns.names)
    return _in_order(columns, count, what)


def _counts_from(first: int, cells: Iterable[Any]) -> bool:
    """Whether these are `first` and the numbers after it, once each and in any order."""
    numbers = [whole_number(cell) for cell in cells]
    return set(numbers) == set(range(first, first + len(numbers)))


def _all_numbers(cells: Iterable[Any]) -> bool:
    return all(whole_number(cell) is not None for cell in cells)


def _in_order(columns: _Columns, count: int | None, what: str) -> tuple[str, ...]:
    if any(isinstance(entry, Mapping) for entry in columns.names):
        raise BicamError(f"{what} must be names, not mappings")
    names = [
        ", ".join(map(str, e)) if isinstance(e, list | tuple) else str(e) for e in columns.names
    ]
    if columns.indices is None:
        return tuple(names)
    first = 1 if count == len(names) and _counts_from(1, columns.indices) else 0
    by_index: dict[int, str] = {}
    for cell, name in zip(columns.indices, names, strict=True):
        index = whole_number(cell)
        if index is None:
            raise BicamError(f"{what} give {name!r} the index {cell!r}, which is no whole number")
        if index - first in by_index:
            raise BicamError(f"{what} give the index {index} twice")
        by_index[index - first] = name
    if count is None:
        count = len(names)
        if missing := set(range(count)) - set(by_index):
            raise BicamError(
                f"{what} have no class {min(missing)}: the indices must be 0, 1, 2, ... with no gap"
            )
    if len(names) > count:
        raise BicamError(f"there are {len(names)} labels, but the model has {count} classes")
    for index, name in by_index.items():
        if index not in range(count):
            raise BicamError(
                f"{what} give {name!r} the index {index}, but the model has {count} classes"
            )
    return tuple(by_index.get(index, f"class {index}") for index in range(count))


def _from_object(source: Any, what: str = "the labels") -> _Columns:
    if isinstance(source, set | frozenset):
        raise BicamError(f"{what} are a set, which has no order: give a list in class order")
    if isinstance(source, str) or not isinstance(source, Iterable):
        raise BicamError(f"{what} must be a list or a mapping, not {source!r}")
    if not isinstance(source, Mapping):
        return _Columns(list(source))
    keys, values = list(source), list(source.values())
    # With digits for names, `class_to_idx` is told from `id2label` by which side is text.
    digit_names = all(isinstance(k, str) and not isinstance(v, str) for k, v in source.items())
    word_names = not _all_numbers(keys) and any(whole_number(v) is not None for v in values)
    if word_names or (digit_names and _counts_from(0, values)):
        return _Columns(keys, values)
    return _Columns(values, keys)


def _from_text(path: PathLike) -> _Columns:
    lines = read_lines(path)
    for delimiter in DELIMITERS:
        rows = list(split_rows(lines, delimiter, path))
        if columns := _under_header(rows, path) or _beside_indices(rows, path):
            return columns
    has_header = title(lines[0]) in _NAME_TITLES or _is_header(lines[0].split())
    body, first_line = (lines[1:], 2) if has_header else (lines, 1)
    return _numbered(body) or _one_a_line(body, first_line, path)


def _is_header(cells: list[str]) -> bool:
    """Of two or more columns, one of them indices. pandas heads a Series with `,0`."""
    titles = set(map(title, cells))
    known = titles & {*_NAME_TITLES, *_INDEX_TITLES}
    return (len(cells) == 2 and not cells[0]) or (len(known) > 1 and bool(known & {*_NAME_TITLES}))


def _under_header(rows: list[Row], path: PathLike) -> _Columns | None:
    start = next((i for i, row in enumerate(rows[:_TITLE_ROWS]) if _is_header(row.cells)), 0)
    if len(rows) < start + 2 or len(rows[start].cells) < 2:
        return None
    titles = [title(cell) for cell in rows[start].cells]
    body = rows[start + 1 :]
    if not _is_header(rows[start].cells):
        # "label, tag" may be a class with a synonym, unless every line has as many cells.
        even = all(len(row.cells) == len(titles) for row in body)
        if not even or not set(titles) & {*_NAME_TITLES, *_INDEX_TITLES}:
            return None
    body = below(rows[start], iter(body), path)
    columns = [[row.cells[place] for row in body] for place in range(len(titles))]

    def titled(known: tuple[str, ...]) -> list[int]:
        return [titles.index(word) for word in known if word in titles]

    if not (named := titled(_NAME_TITLES)):
        return _beside_indices(body, path)
    name = next((place for place in named if not _all_numbers(columns[place])), named[0])
    if blank := [row.line for row in body if not row.cells[name]]:
        raise BicamError(f"line {blank[0]} of {path} has no name")
    # One stray cell is an error in a column of indices, but a column of WordNet ids is none.
    numbered = [p for p in titled(_INDEX_TITLES) if any(map(whole_number, columns[p]))]
    return _Columns(columns[name], next((columns[p] for p in numbered if p != name), None))


def _beside_indices(rows: list[Row], path: PathLike) -> _Columns | None:
    """`0,cat` or `cat,0`. Other numbers are synonyms, as in `911, Porsche`."""
    if not rows or any(len(row.cells) < 2 for row in rows):
        return None
    cells = [row.cells for row in rows]
    ways = [
        _Columns([", ".join(row[1:]) for row in cells], [row[0] for row in cells]),
        _Columns([", ".join(row[:-1]) for row in cells], [row[-1] for row in cells]),
    ]
    whole = [way for way in ways if _counts_from(0, way.indices or ())]
    if len({_in_order(way, None, "") for way in whole}) > 1:
        raise BicamError(f"either column of {path} could be the index: add a header, index,name")
    return next(iter(whole or [way for way in ways if _are_indices(way.indices or ())]), None)


def _are_indices(cells: Sequence[Any]) -> bool:
    """Numbers with a 0 among them are meant as indices, even if they have a gap."""
    return _counts_from(1, cells) or (_all_numbers(cells) and 0 in map(whole_number, cells))


def _numbered(lines: list[str]) -> _Columns | None:
    """`0 cat` or `0: cat`; but not `1 star`, `2 stars`, `3 stars`, or `0 to 9`, `10 to 19`."""
    lines = [line for line in lines if line.strip()]
    found = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    indices, names = [match[1] for match in found], [match[3].strip() for match in found]
    if not found or len(found) < len(lines) or len(set(names)) < 0.9 * len(names):
        return None
    colons = all(match[2].startswith(": ") for match in found)
    if _counts_from(0, indices) or _counts_from(1, indices) or (colons and _are_indices(indices)):
        return _Columns(names, indices)
    return None


def _one_a_line(lines: list[str], first_line: int, path: PathLike) -> _Columns:
    names = []
    for number, line in enumerate(lines, first_line):
        # A spreadsheet pads a row with delimiters, and quotes a name that has a comma.
        name = line.strip().rstrip(",;")
        if re.fullmatch(r'"([^"]|"")*"', name):
            name = name[1:-1].replace('""', '"').strip()
        if name.count('"') % 2 and line.lstrip().startswith('"') and name == line.strip():
            raise BicamError(f"line {number} of {path} opens a quote and never closes it")
        names.append(name)
    while names and not names[-1]:
        names.pop()
    if "" in names or not names:
        blank = first_line + [*names, ""].index("")
        raise BicamError(f"line {blank} of {path} is blank: give one label a line")
    return _Columns(names)
