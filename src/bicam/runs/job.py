"""The work of a run, apart from where it is done and how it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from bicam.errors import BicamError, NotFiniteError
from bicam.images import chunks, in_halves, read_ahead
from bicam.models import Model


class Job(ABC):
    """One row per item. The schema's first column is the item's key, and one is `error`."""

    model: Model
    schema: pa.Schema
    batch_size: int

    @abstractmethod
    def read(self, item: Any) -> Any:
        """Decode an item, on a thread. A `BicamError` becomes that row's `error`."""

    @abstractmethod
    def process(self, decoded: list[Any]) -> list[dict[str, Any]]:
        """The rows of a batch, without their keys."""

    def outdated(self, shards: list[Path], items: Mapping[str, Any]) -> set[str]:
        """The keys of stored rows that no longer hold."""
        return set()

    def tables(self, items: Sequence[tuple[str, Any]]) -> Iterator[pa.Table]:
        """The rows of these keyed items a batch at a time, decoding while the model runs."""
        column = self.schema.names[0]

        def attempt(entry: tuple[str, Any]) -> tuple[dict[str, Any], Any]:
            try:
                return {column: entry[0]}, self.read(entry[1])
            except BicamError as error:
                return {column: entry[0], "error": storable(str(error))}, None

        def fill(some: Sequence[tuple[dict[str, Any], Any]]) -> None:
            try:
                results = self.process([decoded for _, decoded in some])
            except NotFiniteError as error:
                if len(some) > 1:
                    raise
                results = [{"error": storable(f"{some[0][0][column]}: {error}")}]
            for (row, _), result in zip(some, results, strict=True):
                row.update(result)

        for batch in chunks(read_ahead(attempt, items, 2 * self.batch_size), self.batch_size):
            if good := [(row, decoded) for row, decoded in batch if "error" not in row]:
                in_halves(fill, good, NotFiniteError)
            yield pa.Table.from_pylist([row for row, _ in batch], self.schema)


def storable(text: str) -> str:
    """A file name that is not valid UTF-8 keeps its odd bytes as escapes."""
    return text.encode(errors="backslashreplace").decode()
