"""The work of a run, apart from where it is done and how it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from bicam.batching import in_batches, read_ahead
from bicam.errors import BicamError, MixedBatchError, NotFiniteError
from bicam.models import Model
from bicam.runs.digests import content_of, digest, stat_digest

PROVENANCE = {"digest": pa.string(), "content": pa.string(), "stamp": pa.string()}
"""A row's `Task.digest`, and the `content_of` and `stat_digest` its files."""


class Task(NamedTuple):
    """The row that is wanted for one item."""

    item: Any
    names: dict[str, str]
    """The columns that only say which row it is, its key among them. A reused row takes these."""
    files: tuple[str, ...]
    facts: Any
    """As JSON values, all that the row depends on besides the files and the run's settings.

    An item with no file has a digest of its pixels here.
    """

    def digest(self, basis: str, content: str) -> str:
        """Equal for tasks that give the same row. `basis` is the digest of the run's settings."""
        return digest(basis, content, self.facts)


class Job(ABC):
    """One row per task. The schema starts with the key, and has `error` and the `PROVENANCE`."""

    model: Model
    schema: pa.Schema
    batch_size: int
    cumulative = False
    """Whether a folder keeps the rows that a call does not ask for, as a later one may."""

    @abstractmethod
    def read(self, item: Any) -> Any:
        """Decode an item, on a thread. A `BicamError` becomes that row's `error`."""

    @abstractmethod
    def process(self, decoded: list[Any]) -> list[dict[str, Any]]:
        """The rows of a batch, without their names."""

    def tables(self, tasks: Sequence[Task], basis: str) -> Iterator[pa.Table]:
        """The rows of these tasks a batch at a time, decoding while the model runs."""
        key = self.schema.names[0]

        def attempt(task: Task) -> tuple[dict[str, Any], Any]:
            try:
                return self._start_row(task, basis)
            except BicamError as error:
                return task.names | {"error": storable(str(error))}, None

        def table(batch: list[tuple[dict[str, Any], Any]]) -> pa.Table:
            good = [(row, decoded) for row, decoded in batch if "error" not in row]
            try:
                results = self.process([decoded for _, decoded in good]) if good else []
            except NotFiniteError as error:
                if len(batch) > 1:
                    raise
                ((row, _),) = good
                results = [{"error": storable(f"{row[key]}: {error}")}]
            for (row, _), result in zip(good, results, strict=True):
                row.update(result)
            return pa.Table.from_pylist([row for row, _ in batch], self.schema)

        attempts = read_ahead(attempt, tasks, 2 * self.batch_size)
        return in_batches(
            table, attempts, lambda _: self.batch_size, split_on=(NotFiniteError, MixedBatchError)
        )

    def _start_row(self, task: Task, basis: str) -> tuple[dict[str, Any], Any]:
        """The row's names and provenance, and the item decoded from the very bytes they name."""
        stamp, content = stat_digest(task.files), content_of(task.files)
        decoded = self.read(task.item)
        untouched = stamp is not None and stamp == stat_digest(task.files)
        if not untouched and content != content_of(task.files):
            raise BicamError(f"{' or '.join(task.files)} changed while it was read")
        provenance = {"digest": task.digest(basis, content), "content": content, "stamp": stamp}
        return task.names | provenance, decoded


def storable(text: str) -> str:
    """A file name that is not valid UTF-8 keeps its odd bytes as escapes."""
    return text.encode(errors="backslashreplace").decode()
