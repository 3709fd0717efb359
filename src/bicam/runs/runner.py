"""Doing the tasks that a folder holds no row for."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from bicam.errors import BicamError
from bicam.files import PARTIAL, PathLike, owning
from bicam.runs.job import Job, Task
from bicam.runs.reuse import Reuse
from bicam.runs.shards import add_shard, read_rows, shard_paths

SHARD_ROWS, SHARD_SECONDS = 256, 45


class Outcome(NamedTuple):
    reused: int
    """How many of the tasks had their rows already."""
    total: int
    failed: list[str]


def run(
    folder: PathLike,
    job: Job,
    tasks: Sequence[Task],
    settings: dict[str, Any],
    *,
    notes: dict[str, Any] | None = None,
    ray: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Outcome:
    """Give each task the one row in `folder` that a fresh run would. Failed ones are tried again.

    `settings` are what every row depends on: the kind of `job` and the model's identity among
    them. `notes` are only stored. A shard appears whole or not at all, so a run may be killed at
    any moment.
    """
    folder = Path(folder)
    # A dataset may list a photo twice.
    tasks = list({task.names[job.schema.names[0]]: task for task in tasks}.values())
    with owning(folder):
        reuse = Reuse(folder, job, tasks, settings, notes or {})
        if ray and reuse.todo:
            from bicam.runs.cluster import tables_on_ray

            tables = tables_on_ray(job, reuse.todo, reuse.basis, ray)
        else:
            tables = job.tables(reuse.todo, reuse.basis)

        def report(made: int) -> None:
            if progress:
                progress(reuse.count + made, len(tasks))

        with closing(tables):  # type: ignore[type-var]
            at_stake = not reuse.count and shard_paths(folder, "part")
            first = _until_a_result(tables, folder) if at_stake else []
            for scratch in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL}"):
                scratch.unlink()
            reuse.apply()
            _store(folder, chain(first, tables), reuse.settings, report)
        failures = read_rows(shard_paths(folder, "failed"), ["error"])
        return Outcome(reuse.count, len(tasks), sorted({row["error"] for row in failures}))


def task_rows(
    folder: PathLike, tasks: Sequence[Task], columns: list[str] | None = None
) -> list[dict[str, Any]]:
    """The rows of those tasks that did not fail, in the tasks' order. Their key is `key`."""
    rows = {row["key"]: row for row in read_rows(shard_paths(folder, "part"), columns)}
    return [rows.pop(task.names["key"]) for task in tasks if task.names["key"] in rows]


def outside(folder: PathLike, skipped: Iterable[str]) -> list[str]:
    """The skipped files but for those of an output folder that lies among the photos."""
    own = tuple(os.path.join(spell(folder), "") for spell in (os.path.abspath, os.path.realpath))
    return [entry for entry in skipped if not entry.startswith(own)]


def _until_a_result(tables: Iterator[pa.Table], folder: Path) -> list[pa.Table]:
    """A source or a model that gives nothing but errors must not cost a run its rows."""
    seen = []
    for table in tables:
        seen.append(table)
        if table["error"].null_count:
            return seen
    raise BicamError(f"every image failed, so {folder} is left as it was; {seen[0]['error'][0]}")


def _store(
    folder: Path,
    tables: Iterator[pa.Table],
    settings: dict[str, Any],
    report: Callable[[int], None],
) -> None:
    waiting: list[pa.Table] = []
    made, written_at = 0, time.monotonic()

    def flush() -> None:
        table = pa.concat_tables(waiting)
        waiting.clear()
        for kind, wanted in (("part", pc.is_null), ("failed", pc.is_valid)):
            rows = table.filter(wanted(table["error"]))
            for start in range(0, len(rows), SHARD_ROWS):
                add_shard(folder, kind, rows.slice(start, SHARD_ROWS), settings)

    try:
        for table in tables:
            waiting.append(table)
            late = time.monotonic() - written_at > SHARD_SECONDS
            if late or sum(map(len, waiting)) + len(table) > SHARD_ROWS:
                flush()
                written_at = time.monotonic()
            made += len(table)
            report(made)
    finally:
        if waiting:
            flush()
