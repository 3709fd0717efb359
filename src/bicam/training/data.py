"""A dataset's photos as training batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import final

import torch
from torch import Tensor

from bicam.batching import read_ahead
from bicam.datasets import Sample, open_dataset
from bicam.datasets.folders import has_splits
from bicam.errors import BicamError
from bicam.files import PathLike
from bicam.images import prepare
from bicam.models import Model
from bicam.runs import content_of, digest


@final
@dataclass(frozen=True)
class Photos:
    model: Model
    samples: Sequence[Sample]
    names: tuple[str, ...]
    multi_label: bool
    digest: str = ""
    """Of the photos' content and classes, in order. `readable` sets it."""

    def __len__(self) -> int:
        return len(self.samples)

    def batches(self, order: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Model input and one row of 0s and 1s per photo, for each tensor of indices."""

        def read(indices: Tensor) -> tuple[Tensor, Tensor]:
            samples = [self.samples[index] for index in indices.tolist()]
            truth = torch.zeros(len(samples), len(self.names))
            for row, sample in zip(truth, samples, strict=True):
                row[list(sample.classes)] = 1
            items = [prepare(s.path, self.model.require_preprocess, small=False) for s in samples]
            return torch.stack([item.input for item in items]), truth

        for inputs, truth in read_ahead(read, order, 2):
            yield inputs.to(self.model.device), truth.to(self.model.device)

    def readable(self, failures: list[str]) -> Photos:
        """Without the photos that would stop a training hours in."""

        def check(sample: Sample) -> str | BicamError:
            try:
                self.model.require_preprocess().read(sample.path)
                return content_of([sample.path])
            except BicamError as error:
                return error

        samples, facts = [], []
        for sample, found in zip(self.samples, read_ahead(check, self.samples, 64), strict=True):
            if isinstance(found, BicamError):
                failures.append(str(found))
            else:
                samples.append(sample)
                facts.append((found, sample.classes))
        if not samples:
            raise BicamError(f"none of the photos can be read; {failures[0]}")
        return replace(self, samples=samples, digest=digest(facts))

    def in_order(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return self.batches(torch.arange(len(self)).split(size))


def split_photos(model: Model, root: PathLike, skipped: list[str]) -> tuple[Photos, Photos]:
    """The training and held-out photos. Class folders with no splits hold out every fifth.

    Files that are not images are noted in `skipped`.
    """
    data = open_dataset(root, "train")
    skipped += data.skipped
    if len(data.names) < 2:
        raise BicamError(f"{root} has one class, and training needs two or more")
    photos = Photos(model, data.samples, data.names, data.multi_label)
    if data.kind == "folders" and not has_splits(Path(root)):
        by_class = sorted(data.samples, key=lambda sample: sample.classes)
        if not (held := by_class[2::5]):
            raise BicamError(f"{root} has too few photos to hold some out")
        rest = [sample for number, sample in enumerate(by_class) if number % 5 != 2]
        return replace(photos, samples=rest), replace(photos, samples=held)
    other = open_dataset(root, "val")
    skipped += other.skipped
    if unseen := set(other.names) - set(data.names):
        raise BicamError(f"the class {min(unseen)!r} is in {other.root} but has no training photos")
    position = [data.names.index(name) for name in other.names]
    held = [replace(s, classes=tuple(position[i] for i in s.classes)) for s in other.samples]
    return photos, replace(photos, samples=held)
