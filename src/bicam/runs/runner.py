"""Doing the items that a folder does not hold yet."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bicam.errors import BicamError
from bicam.files import PARTIAL, PathLike, owning
from bicam.runs.job import Job
from bicam.runs.shards import check_settings, drop_rows, read_rows, shard_paths, write_shard

SHARD_ROWS, SHARD_SECONDS = 256, 45


def run(
    folder: PathLike,
    job: Job,
    items: Mapping[str, Any],
    settings: dict[str, Any],
    ray: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> set[str]:
    """Give each keyed item exactly one row in `folder`. Items that failed are tried again.

    A shard appears whole or not at all, so a run may be killed at any moment. It returns
    the failed items' errors.
    """
    folder, key = Path(folder), job.schema.names[0]
    with owning(folder):
        if shard_paths(folder):
            check_settings(folder, settings)
        if strangers := set(shard_paths(folder)) - {
            *shard_paths(folder, "part-"),
            *shard_paths(folder, "failed-"),
        }:
            raise BicamError(f"{min(strangers)} is not part of the run: move it out of the folder")
        drop_rows(folder, job.outdated(shard_paths(folder, "part"), items))
        done = {row[key] for row in read_rows(shard_paths(folder, "part"), [key])}
        todo = [(name, item) for name, item in items.items() if name not in done]
        for stale in [*folder.glob(f".*{PARTIAL}"), *shard_paths(folder, "failed")]:
            stale.unlink()
        if ray and todo:
            from bicam.runs.cluster import tables_on_ray

            tables = tables_on_ray(job, todo, ray)
        else:
            tables = job.tables(todo)

        waiting: list[pa.Table] = []
        finished, written_at = len(items) - len(todo), time.monotonic()

        def flush() -> None:
            table = pa.concat_tables(waiting)
            waiting.clear()
            for prefix, wanted in (("part", pc.is_null), ("failed", pc.is_valid)):
                rows = table.filter(wanted(table["error"]))
                for start in range(0, len(rows), SHARD_ROWS):
                    write_shard(folder, prefix, rows.slice(start, SHARD_ROWS), settings)

        try:
            with closing(tables):  # type: ignore[type-var]
                for table in tables:
                    waiting.append(table)
                    late = time.monotonic() - written_at > SHARD_SECONDS
                    if late or sum(map(len, waiting)) + len(table) > SHARD_ROWS:
                        flush()
                        written_at = time.monotonic()
                    finished += len(table)
                    if progress:
                        progress(finished, len(items))
        finally:
            if waiting:
                flush()
        return {row["error"] for row in read_rows(shard_paths(folder, "failed"))}
