"""The photos and their kept patches, read back from an audit's scan."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.auditing.verdicts import Verdicts
from bicam.runs import shard_paths
from bicam.runs.shards import open_shard
from bicam.scanning import ScanPlan


class ScannedPhoto(NamedTuple):
    content: str
    """The digest of the model's input. Sorted by it, photos are in a random order that no name,
    place or kind of source can change."""
    key: str
    number: int
    """Its position in the source."""
    file: str | None
    digest: str
    """Its row's."""
    classes: frozenset[int]
    """Those that the model says it has."""

    @property
    def path(self) -> str:
        return self.file or self.key


class KeptPatches(NamedTuple):
    """The cells that were kept of one photo, for one class."""

    photo: ScannedPhoto
    grid: tuple[int, int]
    cells: np.ndarray
    red: int
    """How many of the first cells are the reddest. The rest are a sample of the others."""
    stored: bytes

    @property
    def tokens(self) -> Tensor:
        values = np.frombuffer(self.stored, np.int8).reshape(len(self.cells), -1)
        return F.normalize(torch.from_numpy(values.astype(np.float32)), dim=1)


def read_kept(
    plan: ScanPlan, verdicts: Verdicts
) -> tuple[list[ScannedPhoto], dict[int, list[KeptPatches]]]:
    """The scanned photos, and the evidence for each class. Both are in the order of `content`."""
    numbers = {image.key: number for number, image in enumerate(plan.images)}
    photos, by_class = [], dict[int, list[KeptPatches]]()
    for row, called in _rows(plan, verdicts):
        number = numbers[row["path"]]
        image = plan.images[number]
        content, classes = row["input"], frozenset(called)
        photos.append(ScannedPhoto(content, image.key, number, image.file, row["digest"], classes))
        for each in row["evidence"]:
            cells = np.array(each["cells"], np.int64)
            evidence = KeptPatches(
                photos[-1], tuple(each["grid"]), cells, each["red"], each["tokens"]
            )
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
        rows = shard.read(["path", "input", "digest", *inner]).to_pylist()
        logits = torch.from_numpy(np.stack(shard.read(["logits"])[0].to_numpy()))
        for row, margins in zip(rows, verdicts.margins(logits), strict=True):
            yield row, (margins > 0).nonzero()[:, 0].tolist()
