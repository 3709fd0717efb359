"""`Explanation`: one small frozen result that plots, metrics, the viewer and commands read."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, cast, final

import numpy as np
import torch
from torch import Tensor

from bicam.errors import BicamError, failing_as
from bicam.explanation.answer import Answer
from bicam.files import PathLike, load_tensors, save_tensors
from bicam.images import Geometry
from bicam.labels import labels_for
from bicam.models import Readout
from bicam.palette import OPACITY

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from PIL.Image import Image

VERSION = 2
"""Version 1 had no regression and no answers, and its grids all start at the corner of the view."""
_TENSORS = ("values", "classes", "logits", "versus")
_PER_IMAGE = ("geometry", "photos", "sources")
_SHARED = ("names", "method", "settings", "signed", "fast_path", "model", "task", "synonyms")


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

    def overlay(
        self, image: int = 0, index: int = 0, *, cmap: Any = None, opacity: float = OPACITY
    ) -> "Image":
        """One map over its photo, as an RGB image of the photo's size.

        `cmap` is a Matplotlib colour map in place of red and blue; its middle is zero.
        """
        from bicam.drawing import Style, overlay
        from bicam.explanation.plotting import panel

        return overlay(self.photos[image], panel(self[image], index), Style(cmap, opacity))

    def plot(
        self,
        *others: "Explanation",
        ax: "Axes | None" = None,
        image: int = 0,
        index: int = 0,
        cmap: Any = None,
        opacity: float = OPACITY,
    ) -> "Figure":
        """Each photo and a panel per class, beside those of `others` for the same photos.

        It draws at most 12 photos, with the 12 most probable classes of each. Given your own
        axes as `ax`, it draws there the one map that `image` and `index` pick. An answer is
        written above a panel for each word that depends on the photo.
        """
        from bicam.drawing import Style, draw_panel
        from bicam.explanation.plotting import panel, plot

        style = Style(cmap, opacity)
        if ax is None and not image and not index:
            return plot([self, *others], style=style)
        if ax is None or others:
            raise BicamError("ax takes one map of one explanation, which image and index pick")
        draw_panel(ax, self.photos[image], panel(self[image], index), style)
        return cast("Figure", ax.figure)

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
    def join(parts: Iterable["Explanation"], most: int) -> "Explanation":
        """One result from those of several batches, of at most so many images in all.

        Each part is copied in as it comes, so the maps are never held twice.
        """
        rest = iter(parts)
        if (first := next(rest, None)) is None:
            raise BicamError("none of the images could be read")
        if len(first) == most:
            return first
        tensors = {
            name: torch.empty(most, *value.shape[1:], dtype=value.dtype)
            for name in _TENSORS
            if (value := getattr(first, name)) is not None
        }
        lists: dict[str, list[Any]] = {name: [] for name in _PER_IMAGE}
        for part in chain([first], rest):
            if part.values.shape[1:] != first.values.shape[1:]:
                raise BicamError(
                    "the images give maps of different sizes: crop them or call per image"
                )
            done = len(lists["sources"])
            for name, tensor in tensors.items():
                tensor[done : done + len(part)] = getattr(part, name)
            for name, entries in lists.items():
                entries += getattr(part, name)
        joined: dict[str, Any] = {name: tuple(entries) for name, entries in lists.items()}
        joined |= {name: tensor[: len(lists["sources"])] for name, tensor in tensors.items()}
        return replace(first, **joined)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `Explanation.load` opens with no model."""
        tensors = {name: value for name in _TENSORS if (value := getattr(self, name)) is not None}
        tensors |= {f"photo.{i}": torch.from_numpy(photo) for i, photo in enumerate(self.photos)}
        fields = {name: getattr(self, name) for name in (*_SHARED, "sources")}
        fields["geometry"] = [asdict(geometry) for geometry in self.geometry]
        if self.answer:
            fields["answer"] = asdict(self.answer)
        save_tensors(path, "explanation", VERSION, tensors, fields)

    @classmethod
    def load(cls, path: PathLike) -> "Explanation":
        tensors, fields = load_tensors(path, "explanation", VERSION)
        with failing_as(f"{path} is damaged", KeyError, TypeError):
            fields |= {name: tuple(fields[name]) for name in ("names", "sources")}
            fields["geometry"] = tuple(map(Geometry.from_dict, fields["geometry"]))
            if "answer" in fields:
                fields["answer"] = Answer.from_dict(fields["answer"])
            photos = [tensors.pop(f"photo.{i}").numpy() for i in range(len(fields["sources"]))]
            return cls(**{"versus": None, **tensors, **fields}, photos=tuple(photos))
