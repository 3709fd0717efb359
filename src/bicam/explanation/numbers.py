"""What an `Explanation` holds, and the numbers that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bicam.errors import BicamError
from bicam.explanation.answer import Answer
from bicam.images import Geometry
from bicam.labels import labels_for
from bicam.models import EMBEDDING, Readout

TENSORS = ("values", "classes", "logits", "versus")
PER_IMAGE = ("geometry", "photos", "sources")
"""Those two kinds of field have an entry for each image."""


@dataclass(frozen=True, eq=False, repr=False)
class Numbers:
    """An `Explanation` without its drawing and saving, which are built on this."""

    values: Tensor
    """Raw float32 maps on the CPU, `[images, classes, rows, cols]`; never clipped or rescaled."""
    classes: Tensor
    """The explained classes' indices, `[images, classes]`."""
    logits: Tensor
    """The model's whole output, `[images, all classes]`."""
    versus: Tensor | None
    """The class that each image's maps are contrasted with, `[images]`."""
    names: tuple[str, ...]
    """The names of all the model's classes."""
    method: str
    settings: dict[str, Any]
    signed: bool
    fast_path: bool
    model: str
    task: str
    geometry: tuple[Geometry, ...]
    photos: tuple[np.ndarray, ...]
    """A small copy of each photo, as `[H, W, 3]` bytes."""
    sources: tuple[str | None, ...]
    """Each image's path, if it had one."""
    synonyms: bool = True
    """Whether commas in the names part synonyms. In a prompt they are text."""
    answer: Answer | None = None
    """From `ask`: the answer whose words are the classes."""

    @cached_property
    def labels(self) -> list[list[str]]:
        """The explained classes' names, `[images][classes]`."""
        return [[self.names[index] for index in row] for row in self.classes.tolist()]

    @property
    def readout(self) -> Readout:
        return Readout(self.task, labels_for(self.names, len(self.names), self.synonyms))

    @property
    def probabilities(self) -> Tensor:
        """The softmax or sigmoid of `logits`. NaN for a regression."""
        return self.readout.probabilities(self.logits)

    @property
    def scores(self) -> Tensor:
        """The explained outputs' values, `[images, classes]`, less that of any `versus`."""
        own = self.logits.gather(1, self.classes)
        return own if self.versus is None else own - self.logits.gather(1, self.versus[:, None])

    @property
    def holds_pairs(self) -> bool:
        """From `compare`: whether each query is followed by its match, which has its cosine."""
        return self.task == EMBEDDING and torch.equal(self.logits[::2], self.logits[1::2])

    @property
    def text(self) -> str | None:
        """From `ask`: the whole answer."""
        return self.answer.text if self.answer else None

    @property
    def dependence(self) -> Tensor | None:
        """From `ask`: `log(p with the photo / p without)` of each word, `[images, classes]`."""
        return torch.tensor(self.answer.dependence)[self.classes] if self.answer else None

    @property
    def positive(self) -> Tensor:
        return self.values.clamp(min=0)

    @property
    def negative(self) -> Tensor:
        return (-self.values).clamp(min=0)

    @property
    def pnr(self) -> Tensor:
        """Positive-to-negative ratio, `[images, classes]`. NaN for an unsigned method."""
        ratio = self.positive.sum((2, 3)) / (self.negative.sum((2, 3)) + 1e-8)
        return ratio if self.signed else torch.full_like(ratio, torch.nan)

    def heatmap(self, image: int = 0, index: int = 0) -> Tensor:
        """One map in the upright photo's pixels, `[H, W]`; zero where the model never looked."""
        return torch.from_numpy(self.geometry[image].project(self.values[image, index].numpy()))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, images: int | slice | Sequence[int] | Tensor | np.ndarray) -> Self:
        """One image's part, or that of a slice, a list of numbers or a mask."""
        if isinstance(images, int):
            start = range(len(self))[images]
            images = slice(start, start + 1)
        elif isinstance(images, tuple):
            raise BicamError(
                f"an explanation is indexed by image alone, as in [[0, 1]]; not {images}"
            )
        numbers = _numbers(images, len(self))
        rows = images if isinstance(images, slice) else numbers  # A slice copies no maps.
        parts: dict[str, Any] = {}
        for name in TENSORS:
            if (tensor := getattr(self, name)) is not None:
                parts[name] = tensor[rows]
        for name in PER_IMAGE:
            if entries := getattr(self, name):
                parts[name] = tuple(entries[number] for number in numbers)
        return replace(self, **parts)


def _numbers(images: Any, count: int) -> list[int]:
    if isinstance(images, slice):
        return list(range(count)[images])
    picked = np.atleast_1d(images.cpu() if isinstance(images, Tensor) else images)
    if picked.ndim > 1 or (picked.size and picked.dtype.kind not in "iub"):
        raise BicamError(f"pick images by a number, a slice, a list or a mask; not {images!r}")
    if picked.dtype == bool:
        return np.arange(count)[picked].tolist()
    return [range(count)[number] for number in picked.tolist()]
