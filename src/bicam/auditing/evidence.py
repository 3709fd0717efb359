"""A scan that also keeps some tokens of each photo, most of them red, and reading them back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, final

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.auditing.tokens import tokens_during
from bicam.explanation import Question
from bicam.images import Batch, Geometry
from bicam.models import SINGLE_LABEL, Readout
from bicam.runs import shard_paths
from bicam.runs.shards import open_shard
from bicam.scanning import ScanPlan
from bicam.scanning.job import Scanning
from bicam.tracing import Axis, Grid

VERSION = 1
"""Of the column `evidence`."""
RED_SHARE, MOST_RED = 1 / 3, 64
"""Many, since a mark beside an easy object is only faintly red."""
OTHER_SHARE, MOST_OTHERS = 1 / 8, 24
"""A frame or a backdrop spreads its evidence so thinly that none of its cells is among those."""
MOST_CLASSES = 3
"""Of one photo, where classes do not exclude each other."""


class Verdicts(NamedTuple):
    """Which classes the model says are in a photo."""

    readout: Readout
    has_prompts: bool

    def margins(self, columns: Tensor) -> Tensor:
        """`[..., classes]`, above zero for those. The best prompt is one, however low it scores."""
        best = columns.topk(2).values
        lead = columns - torch.where(columns == best[..., :1], best[..., 1:], best[..., :1])
        if self.readout.task == SINGLE_LABEL:
            return lead
        return torch.maximum(columns, lead) if self.has_prompts else columns

    @property
    def most(self) -> int:
        return 1 if self.readout.task == SINGLE_LABEL else MOST_CLASSES


@final
@dataclass
class Gathering(Scanning):
    verdicts: Verdicts

    schema = Scanning.schema.append(
        pa.field(
            "evidence",
            pa.list_(
                pa.struct(
                    {
                        "class": pa.int32(),
                        "map": Scanning.schema.field("map").type,
                        "grid": pa.list_(pa.int32()),
                        "cells": pa.list_(pa.int32()),
                        "red": pa.int32(),
                        "tokens": pa.binary(),
                    }
                )
            ),
        )
    )

    def rows(self, batch: Batch, truths: list[Any]) -> list[dict[str, Any]]:
        question = Question(top=self.verdicts.most, beside=truths)
        result, tokens = tokens_during(
            lambda: self.explain(batch, question), self.model, batch.inputs
        )
        seen = _grid_of(result.geometry[0], result.values.shape[2:], batch.inputs.pixels.shape[2:])
        redness = seen.move(result.values, tokens.grid).flatten(2)
        is_called = self.verdicts.margins(result.logits) > 0
        rows = []
        for number, truth in enumerate(truths):
            classes = result.classes[number, : self.verdicts.most].tolist()
            evidence = [
                {"class": index, "map": result.values[number, column].tolist()}
                | _kept(redness[number, column], tokens.values[number])
                for column, index in enumerate(classes)
                if is_called[number, index] and classes.index(index) == column
            ]
            rows.append(self.row(result[number], truth) | {"evidence": evidence})
        return rows


def _grid_of(geometry: Geometry, cells: Sequence[int], pixels: Sequence[int]) -> Grid:
    """Where a map of so many cells lies in model input of so many pixels."""
    sides = zip(cells, pixels, geometry.offset, geometry.extent, strict=True)
    return Grid(*(Axis(n, offset * side, extent * side / n) for n, side, offset, extent in sides))


@cache
def _shuffled(cells: int) -> np.ndarray:
    """The same order for every photo."""
    return np.random.RandomState(0).permutation(cells)


def _kept(redness: Tensor, tokens: Tensor) -> dict[str, Any]:
    """A token's length does not matter, so each is stored as bytes that use their whole range."""
    values, reddest = redness.topk(min(math.ceil(len(redness) * RED_SHARE), MOST_RED))
    red = reddest[values > 0].numpy()
    shuffled = _shuffled(len(redness))
    others = shuffled[~np.isin(shuffled, red)]
    cells = np.append(red, others[: min(math.ceil(len(redness) * OTHER_SHARE), MOST_OTHERS)])
    chosen = F.normalize(tokens.flatten(0, 1)[cells.tolist()], p=torch.inf, dim=1)
    content = (chosen * 127).round().char().numpy().tobytes()
    return {"grid": tokens.shape[:2], "cells": cells.tolist(), "red": len(red), "tokens": content}


class Photo(NamedTuple):
    content: str
    """A digest. Sorted by it, photos are in a random order that no name or place can change."""
    key: str
    number: int
    """Its position in the source."""
    file: str | None
    digest: str
    """Its row's."""
    classes: frozenset[int]
    """Those that the model says it has, and its true one."""

    @property
    def path(self) -> str:
        return self.file or self.key


class Evidence(NamedTuple):
    """The cells that were kept of one photo, for one class."""

    photo: Photo
    grid: tuple[int, int]
    cells: np.ndarray
    red: int
    """How many of the first cells are the reddest. The rest are a sample of the others."""
    stored: bytes

    @property
    def tokens(self) -> Tensor:
        values = np.frombuffer(self.stored, np.int8).reshape(len(self.cells), -1)
        return F.normalize(torch.from_numpy(values.astype(np.float32)), dim=1)


def read_evidence(
    plan: ScanPlan, verdicts: Verdicts
) -> tuple[list[Photo], dict[int, list[Evidence]]]:
    """The scanned photos, and the evidence for each class. Both are in the order of `content`."""
    numbers = {image.key: number for number, image in enumerate(plan.images)}
    photos, by_class = [], dict[int, list[Evidence]]()
    for row, called in _rows(plan, verdicts):
        number = numbers[row["path"]]
        image = plan.images[number]
        classes = frozenset({*called, row["true_class"]} - {None})
        content = image.pixels or row["content"]
        photos.append(Photo(content, image.key, number, image.file, row["digest"], classes))
        for each in row["evidence"]:
            cells = np.array(each["cells"], np.int64)
            evidence = Evidence(photos[-1], tuple(each["grid"]), cells, each["red"], each["tokens"])
            by_class.setdefault(each["class"], []).append(evidence)
    for found in by_class.values():
        found.sort(key=lambda evidence: evidence.photo)
    return sorted(photos), dict(sorted(by_class.items()))


def _rows(plan: ScanPlan, verdicts: Verdicts) -> Iterator[tuple[dict[str, Any], list[int]]]:
    """Each row, without its maps, and the classes that the model calls in it."""
    fields = "class", "grid", "cells", "red", "tokens"
    inner = [f"evidence.list.element.{name}" for name in fields]
    for path in shard_paths(plan.output, "part"):
        shard = open_shard(path)
        rows = shard.read(["path", "content", "digest", "true_class", *inner]).to_pylist()
        logits = torch.from_numpy(np.stack(shard.read(["logits"])[0].to_numpy()))
        for row, margins in zip(rows, verdicts.margins(logits), strict=True):
            yield row, (margins > 0).nonzero()[:, 0].tolist()
