"""A dataset's photos as training batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import final

import torch
from torch import Tensor

from bicam.datasets import Sample, open_dataset
from bicam.datasets.folders import has_splits
from bicam.errors import BicamError, noting
from bicam.files import PathLike
from bicam.images import prepare, read_ahead, read_photo
from bicam.models import Model


@final
@dataclass(frozen=True)
class Photos:
    model: Model
    samples: Sequence[Sample]
    names: tuple[str, ...]
    multi_label: bool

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

    def readable(self, failures: list[str]) -> "Photos":
        """Without the photos that would stop a training hours in."""

        def check(sample: Sample) -> Sample | None:
            with noting(failures):
                read_photo(sample.path)
                return sample
            return None

        if not (samples := [*filter(None, read_ahead(check, self.samples, 64))]):
            raise BicamError(f"none of the photos can be read; {failures[0]}")
        return replace(self, samples=samples)

    def in_order(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return self.batches(torch.arange(len(self)).split(size))


def split_photos(model: Model, root: PathLike) -> tuple[Photos, Photos]:
    """The training and held-out photos. Class folders with no splits hold out every fifth."""
    data = open_dataset(root, "train")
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
    if unseen := set(other.names) - set(data.names):
        raise BicamError(f"the class {min(unseen)!r} is in {other.root} but has no training photos")
    position = [data.names.index(name) for name in other.names]
    held = [replace(s, classes=tuple(position[i] for i in s.classes)) for s in other.samples]
    return photos, replace(photos, samples=held)
