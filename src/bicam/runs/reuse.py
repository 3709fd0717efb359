"""Which of a folder's rows still hold, and bringing it down to those."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, final

import pyarrow as pa

from bicam.batching import read_ahead
from bicam.errors import BicamError, noting
from bicam.files import to_json
from bicam.models import identity
from bicam.runs.digests import content_of, digest, stat_digest
from bicam.runs.job import Job, Task
from bicam.runs.shards import VERSION, DamagedError, Shard, open_shard, shard_paths, write_shard


class _Row(NamedTuple):
    shard: Path
    number: int
    key: str
    digest: str
    content: str
    stamp: str | None


class _Claim(NamedTuple):
    """A stored row that is a task's, and the stamp that the task's files have today."""

    row: _Row
    task: Task
    stamp: str | None


@final
class Reuse:
    """Matches tasks to stored rows by digest. The folder is untouched until `apply`."""

    def __init__(
        self,
        folder: Path,
        job: Job,
        tasks: Sequence[Task],
        settings: dict[str, Any],
        notes: dict[str, Any],
    ) -> None:
        self._folder, self._job, self._key = folder, job, job.schema.names[0]
        self._rows: list[_Row] = []
        self._other_notes: set[Path] = set()
        settings, notes = json.loads(to_json([settings, notes]))
        self.basis = digest(VERSION, settings)
        for path, shard in _sound_shards(folder, settings["job"]):
            if not self._rows and identity.same_model(shard.settings, settings):
                # The model is described as it first was, so that rounding changes no digest.
                settings |= {name: shard.settings[name] for name in identity.FIELDS}
                self.basis = digest(VERSION, settings)
            if shard.settings.get("basis") == self.basis and path.name.startswith("part"):
                self._rows += _stored_rows(path, shard, self._key)
                if any(shard.settings.get(name) != note for name, note in notes.items()):
                    self._other_notes.add(path)
        self.settings = settings | notes | {"basis": self.basis}
        self._claims = self._match(tasks)
        self.count = len(self._claims)
        self.todo = [task for task in tasks if task.names[self._key] not in self._claims]

    def _match(self, tasks: Sequence[Task]) -> dict[str, _Claim]:
        if not self._rows:
            return {}
        by_digest = {row.digest: row for row in self._rows}
        by_key = {row.key: row for row in self._rows}
        stamps = {
            files: stat_digest(files) for files in dict.fromkeys(task.files for task in tasks)
        }
        claims: dict[str, _Claim] = {}

        def claim(contents: dict[tuple[str, ...], str]) -> None:
            for task in tasks:
                key = task.names[self._key]
                if key not in claims and task.files in contents:
                    wanted = task.digest(self.basis, contents[task.files])
                    # Copies of one photo share a digest, and each should keep its own row.
                    row = by_key.get(key)
                    if row is None or row.digest != wanted:
                        row = by_digest.get(wanted)
                    if row:
                        claims[key] = _Claim(row, task, stamps[task.files])

        known = {row.stamp: row.content for row in self._rows if row.stamp}
        claim({files: known[stamp] for files, stamp in stamps.items() if stamp in known})
        # Other files are read only if rows are left for them, so a stopped run goes on at once.
        if len({claim.row for claim in claims.values()}) < len(self._rows):
            unknown = [files for files, stamp in stamps.items() if stamp not in known]
            contents = zip(unknown, read_ahead(_content, unknown, 64), strict=True)
            claim({files: content for files, content in contents if content is not None})
        return claims

    def apply(self) -> None:
        """Drop the rows that do not hold, and give the others today's names."""
        kept: dict[Path, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
        for key, (row, task, stamp) in self._claims.items():
            same = (key, stamp) == (row.key, row.stamp)
            kept[row.shard].append((row.number, {} if same else task.names | {"stamp": stamp}))
        for row in self._spare_rows():
            kept[row.shard].append((row.number, {}))
        sizes = {row.shard: row.number + 1 for row in self._rows}
        for path in shard_paths(self._folder):
            if path not in kept:
                path.unlink()
        for path, rows in kept.items():
            renamed = any(changes for _, changes in rows)
            if renamed or len(rows) != sizes[path] or path in self._other_notes:
                write_shard(path, _edited(open_shard(path).read(), rows), self.settings)

    def _spare_rows(self) -> list[_Row]:
        """The rows that a cumulative job keeps: no task has their key or has taken them."""
        if not self._job.cumulative:
            return []
        asked = self._claims.keys() | {task.names[self._key] for task in self.todo}
        taken = {claim.row for claim in self._claims.values()}
        spare = {row.key: row for row in self._rows if row.key not in asked and row not in taken}
        return list(spare.values())


def _sound_shards(folder: Path, job: str) -> Iterator[tuple[Path, Shard]]:
    """The shards that are not damaged. A folder that is not this job's is an error."""
    paths = shard_paths(folder)
    if not paths and any(folder.glob("[!.]*.parquet")):
        raise BicamError(f"{folder} holds Parquet files that are not a run's: give another folder")
    for path in paths:
        try:
            shard = open_shard(path)
        except DamagedError:
            continue
        if shard.settings.get("job") != job:
            raise BicamError(f"{folder} holds another kind of run: give another folder")
        yield path, shard


def _stored_rows(path: Path, shard: Shard, key: str) -> list[_Row]:
    columns = shard.read([key, "digest", "content", "stamp"]).to_pydict().values()
    return [_Row(path, number, *cells) for number, cells in enumerate(zip(*columns, strict=True))]


def _content(files: tuple[str, ...]) -> str | None:
    with noting([]):  # The job reports it, when it tries these files itself.
        return content_of(files)
    return None


def _edited(table: pa.Table, rows: list[tuple[int, dict[str, Any]]]) -> pa.Table:
    """The rows of these numbers, each with its changed cells."""
    table = table.take([number for number, _ in rows])
    for name in {name for _, changes in rows for name in changes}:
        old = table[name].to_pylist()
        cells = [changes.get(name, cell) for (_, changes), cell in zip(rows, old, strict=True)]
        table = table.set_column(table.column_names.index(name), name, pa.array(cells, pa.string()))
    return table
