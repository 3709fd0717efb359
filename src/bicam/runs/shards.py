"""A run's folder: numbered Parquet files, each with the run's settings and a checksum."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from bicam.errors import BicamError, failing_as
from bicam.files import PathLike, stamp, unstamp, writing

VERSION = 2
"""Rows of an older version can be read, but are never reused."""
ROWS_IN_MEMORY = 2048
_NAME = re.compile(r"(part|failed)-[0-9]{6}\.parquet")
_MARK, _BLANK = b"bicam-crc32:", b"00000000"
_DAMAGED = "{} is damaged (repeat the command that made it)"


class DamagedError(BicamError):
    """A shard that is not as it was written."""


class Shard(NamedTuple):
    settings: dict[str, Any]
    file: pq.ParquetFile

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self.file.read(columns, use_threads=False)


def shard_paths(folder: PathLike, kind: str = "") -> list[Path]:
    """`part` files hold results, and `failed` files the errors. Any other file is not the run's."""
    return sorted(path for path in Path(folder).glob(f"{kind}*") if _NAME.fullmatch(path.name))


def open_shard(path: Path) -> Shard:
    with failing_as(f"cannot read {path}", OSError):
        data = path.read_bytes()
    damaged = DamagedError(_DAMAGED.format(path))
    at = _checksum_position(data)
    if at and data[at : at + len(_BLANK)] != _checksum(data, at):
        raise damaged
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        metadata = file.schema_arrow.metadata or {}
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise damaged from error
    if not at and b"checksum" in metadata and b"bicam" in metadata:
        raise damaged
    return Shard(unstamp(metadata.get(b"bicam", "{}"), "run", VERSION if at else 1, path), file)


def read_settings(folder: PathLike) -> dict[str, Any]:
    if not (paths := shard_paths(folder)):
        raise BicamError(f"{folder} holds no run")
    return open_shard(paths[0]).settings


def read_rows(paths: Sequence[Path], columns: list[str] | None = None) -> list[dict[str, Any]]:
    return [row for path in paths for row in open_shard(path).read(columns).to_pylist()]


def rows_in_order(paths: Sequence[Path], columns: list[str] | None) -> Iterator[dict[str, Any]]:
    """One row per key, sorted by key, whichever shards they came to lie in."""
    places = _places(paths)
    for keys in batched(sorted(places), ROWS_IN_MEMORY, strict=False):
        by_shard: dict[Path, dict[str, int]] = defaultdict(dict)
        for key in keys:
            path, number = places[key]
            by_shard[path][key] = number
        rows: dict[str, dict[str, Any]] = {}
        for path, numbers in by_shard.items():
            table = open_shard(path).read(columns).take(list(numbers.values()))
            rows.update(zip(numbers, table.to_pylist(), strict=True))
        yield from (rows[key] for key in keys)


def find_row(paths: Sequence[Path], keys: Sequence[str]) -> dict[str, Any] | None:
    """The row of the first of these keys that has one."""
    places = _places(paths)
    for key in keys:
        if key in places:
            path, number = places[key]
            return open_shard(path).read().slice(number, 1).to_pylist()[0]
    return None


def _places(paths: Sequence[Path]) -> dict[str, tuple[Path, int]]:
    """Each key's shard and row number. Only that column is read, so nothing is checked yet."""
    places: dict[str, tuple[Path, int]] = {}
    for path in paths:
        with failing_as(_DAMAGED.format(path)), pq.ParquetFile(path) as file:
            keys = file.read([file.schema.column(0).name], use_threads=False)[0].to_pylist()
        for number, key in enumerate(keys):
            places.setdefault(key, (path, number))
    return places


def add_shard(folder: Path, kind: str, table: pa.Table, settings: dict[str, Any]) -> None:
    numbers = (int(path.stem.rpartition("-")[2]) for path in shard_paths(folder, kind))
    write_shard(folder / f"{kind}-{max(numbers, default=-1) + 1:06d}.parquet", table, settings)


def write_shard(path: Path, table: pa.Table, settings: dict[str, Any]) -> None:
    """Parquet's own checksums leave out page headers and the footer, so this one is the file's."""
    metadata = {"bicam": stamp("run", VERSION, settings), "checksum": _MARK + _BLANK}
    with writing(path) as scratch:
        pq.write_table(table.replace_schema_metadata(metadata), scratch, compression="zstd")
        data = scratch.read_bytes()
        at = _checksum_position(data)
        scratch.write_bytes(data[:at] + _checksum(data, at) + data[at + len(_BLANK) :])


def _checksum_position(data: bytes) -> int:
    """Zero in a file that has none."""
    found = data.rfind(_MARK)
    return 0 if found < 0 else found + len(_MARK)


def _checksum(data: bytes, at: int) -> bytes:
    """Of all bytes but its own."""
    view = memoryview(data)
    return b"%08x" % zlib.crc32(view[at + len(_BLANK) :], zlib.crc32(view[:at]))
