"""`Explanation`: one small frozen result that plots, metrics, the viewer and commands read."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, final

import numpy as np
import torch
from torch import Tensor

from bicam.errors import BicamError, failing_as
from bicam.files import PathLike, load_tensors, save_tensors
from bicam.images import Geometry
from bicam.models import probabilities

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSION = 1
_TENSORS = ("values", "classes", "logits", "versus")
_PER_IMAGE = ("geometry", "photos", "sources")
_SHARED = ("names", "method", "settings", "signed", "fast_path", "model", "task")


@final
@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Maps for some classes of some images. `explanation[i]` is image i alone."""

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

    @cached_property
    def labels(self) -> list[list[str]]:
        """The explained classes' names, `[images][classes]`."""
        return [[self.names[index] for index in row] for row in self.classes.tolist()]

    @property
    def probabilities(self) -> Tensor:
        """The softmax or sigmoid of `logits`."""
        return probabilities(self.logits, self.task)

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

    def plot(self, *others: "Explanation") -> "Figure":
        """Each photo and a panel per class, beside those of `others` for the same photos.

        It draws at most 12 photos, with the 12 most probable classes of each.
        """
        from bicam.explanation.plotting import plot

        return plot([self, *others])

    def _repr_png_(self) -> bytes:
        from bicam.drawing import encode

        return encode(self.plot(), "png")

    def __repr__(self) -> str:
        images, classes, rows, cols = self.values.shape
        return f"Explanation({self.method}: {images} images, {classes} classes, {rows}x{cols})"

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, images: int | slice) -> "Explanation":
        if not isinstance(images, slice):
            start = range(len(self))[images]
            images = slice(start, start + 1)
        parts = {name: getattr(self, name) for name in _TENSORS + _PER_IMAGE}
        return replace(self, **{k: v[images] for k, v in parts.items() if v is not None})

    @staticmethod
    def join(parts: Sequence["Explanation"]) -> "Explanation":
        """One result from those of several batches."""
        if len(parts) == 1:
            return parts[0]
        if len({part.values.shape[1:] for part in parts}) > 1:
            raise BicamError("the images give maps of different sizes: crop them or call per image")
        joined: dict[str, Any] = {}
        for name in _TENSORS + _PER_IMAGE:
            if (each := [getattr(part, name) for part in parts])[0] is not None:
                joined[name] = torch.cat(each) if name in _TENSORS else tuple(chain(*each))
        return replace(parts[0], **joined)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `Explanation.load` opens with no model."""
        tensors = {name: value for name in _TENSORS if (value := getattr(self, name)) is not None}
        tensors |= {f"photo.{i}": torch.from_numpy(photo) for i, photo in enumerate(self.photos)}
        fields = {name: getattr(self, name) for name in (*_SHARED, "sources")}
        fields["geometry"] = [asdict(geometry) for geometry in self.geometry]
        save_tensors(path, "explanation", VERSION, tensors, fields)

    @classmethod
    def load(cls, path: PathLike) -> "Explanation":
        tensors, fields = load_tensors(path, "explanation", VERSION)
        with failing_as(f"{path} is damaged", KeyError, TypeError):
            fields |= {name: tuple(fields[name]) for name in ("names", "sources")}
            fields["geometry"] = tuple(map(Geometry.from_dict, fields["geometry"]))
            photos = [tensors.pop(f"photo.{i}").numpy() for i in range(len(fields["sources"]))]
            return cls(**{"versus": None, **tensors, **fields}, photos=tuple(photos))
