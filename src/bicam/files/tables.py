"""Tables as spreadsheets save them: any delimiter, titles above the header, and empty rows."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bicam.errors import BicamError
from bicam.files.text import PathLike, read_text

DELIMITERS = ",;\t|"
_WHOLE = re.compile(r"[0-9]{1,15}(\.0*|,00?)?|[0-9](\.[0-9]+)?[eE]\+0[0-9]")


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Stripped, and without the empty ones at the end."""


def whole_number(cell: Any) -> int | None:
    """7 from `7`, `07`, `7.0`, `7,0` or `7.0e+00`, as pandas and NumPy save a column of floats."""
    if not _WHOLE.fullmatch(text := str(cell).strip()):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def title(cell: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", cell.casefold())


def read_lines(path: PathLike) -> list[str]:
    """The lines up to the last that is not blank, each ending in one line feed."""
    text = read_text(path)
    if "\0" in text:
        raise BicamError(f"{path} is not plain text: save it as CSV in UTF-8")
    return io.StringIO(text.rstrip() + "\n", newline=None).readlines()


def split_rows(lines: list[str], delimiter: str, path: PathLike) -> Iterator[Row]:
    """The rows that are not empty."""
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for raw in reader:
            if "\n" in "".join(raw):
                _check_quotes(lines[start : reader.line_num], delimiter, len(raw))
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(start + 1, cells)
            start = reader.line_num
    except csv.Error:
        raise BicamError(f"line {start + 1} of {path} opens a quote and never closes it") from None


def _check_quotes(lines: list[str], delimiter: str, width: int) -> None:
    """A cell may span lines. Two stray quotes look the same, but have whole rows between them."""
    list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    if width > 1 and all(line.count(delimiter) >= width - 1 for line in lines if line.strip()):
        raise csv.Error


def below(header: Row, rows: Iterator[Row], path: PathLike) -> list[Row]:
    """The rest of the rows, as wide as the header. Joined files repeat the header."""
    width, body = len(header.cells), []
    for line, cells in rows:
        if len(cells) > width:
            raise BicamError(
                f"line {line} of {path} has more cells than its header: quote any that hold the "
                "delimiter"
            )
        if cells != header.cells:
            body.append(Row(line, cells + [""] * (width - len(cells))))
    return body


def read_table(
    path: PathLike, *columns: str, optional: tuple[str, ...] = ()
) -> list[tuple[int, list[str]]]:
    """Line numbers and these columns' cells, below the line that has their titles."""
    lines = read_lines(path)
    for delimiter in DELIMITERS:
        rows = split_rows(lines, delimiter, path)
        for header in rows:
            names = [title(cell) for cell in header.cells]
            if set(columns) <= set(names):
                wanted = columns + optional
                if twice := [name for name in wanted if names.count(name) > 1]:
                    raise BicamError(f"{path} has two columns called {twice[0]}")
                places = [names.index(name) if name in names else None for name in wanted]
                return [
                    (line, ["" if place is None else cells[place] for place in places])
                    for line, cells in below(header, rows, path)
                ]
    raise BicamError(f"{path} needs a header line with the columns {', '.join(columns)}")
