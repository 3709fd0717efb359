"""A run's folder: Parquet files and nothing else. Each file carries the run's settings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bicam.errors import BicamError, failing_as
from bicam.files import PathLike, stamp, unstamp, writing

VERSION = 1


def shard_paths(folder: PathLike, prefix: str = "") -> list[Path]:
    """`part` files hold results, and `failed` files the items that could not be read."""
    return sorted(Path(folder).glob(f"{prefix}*.parquet"))


def read_settings(folder: PathLike) -> dict[str, Any]:
    if not (paths := shard_paths(folder)):
        raise BicamError(f"{folder} holds no run")
    with failing_as(f"cannot read {paths[0]}"):
        metadata = pq.read_schema(paths[0]).metadata or {}
    return unstamp(metadata.get(b"bicam", "{}"), "run", VERSION, paths[0])


def check_settings(folder: Path, settings: dict[str, Any]) -> None:
    stored, wanted = read_settings(folder), json.loads(json.dumps(settings))
    if changed := [key for key in wanted if stored.get(key) != wanted[key]]:
        raise BicamError(
            f"{folder} holds a run made with other settings ({', '.join(changed)}): "
            "give another folder, or the same model and settings"
        )


def read_rows(paths: Sequence[Path], columns: list[str] | None = None) -> list[dict[str, Any]]:
    rows = []
    for path in paths:
        with failing_as(f"cannot read {path} (delete it to have its rows made again)"):
            rows += pq.ParquetFile(path).read(columns).to_pylist()
    return rows


def write_shard(folder: Path, prefix: str, table: pa.Table, settings: dict[str, Any]) -> None:
    numbers = (int(path.stem.rpartition("-")[2]) for path in shard_paths(folder, prefix))
    path = folder / f"{prefix}-{max(numbers, default=-1) + 1:06d}.parquet"
    _write(path, table.replace_schema_metadata({"bicam": stamp("run", VERSION, settings)}))


def drop_rows(folder: Path, keys: set[str]) -> None:
    for path in shard_paths(folder, "part") if keys else []:
        table = pq.read_table(path)
        if not all(kept := [key not in keys for key in table[0].to_pylist()]):
            _write(path, table.filter(kept))


def _write(path: Path, table: pa.Table) -> None:
    with writing(path) as scratch:
        pq.write_table(table, scratch, compression="zstd")
