"""`Explanation`: one small frozen result that plots, metrics, the viewer and commands read."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, cast, final

import torch

from bicam.errors import BicamError, failing_as
from bicam.explanation.answer import Answer
from bicam.explanation.numbers import PER_IMAGE, TENSORS, Numbers
from bicam.files import PathLike, load_tensors, save_tensors
from bicam.images import Geometry
from bicam.palette import OPACITY

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from PIL.Image import Image

VERSION = 2
"""Version 1 had no regression and no answers, and its grids all start at the corner of the view."""
_SHARED = ("names", "method", "settings", "signed", "fast_path", "model", "task", "synonyms")


@final
@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Numbers):
    """Maps for some classes of some images. `explanation[i]` is image i alone."""

    def overlay(
        self, image: int = 0, index: int = 0, *, cmap: Any = None, opacity: float = OPACITY
    ) -> Image:
        """One map over its photo, as an RGB image of the photo's size.

        `cmap` is a Matplotlib colour map in place of red and blue; its middle is zero.
        """
        from bicam.drawing import Style, overlay
        from bicam.explanation.plotting import panel

        return overlay(self.photos[image], panel(self[image], index), Style(cmap, opacity))

    def plot(
        self,
        *others: Explanation,
        ax: Axes | None = None,
        image: int = 0,
        index: int = 0,
        cmap: Any = None,
        opacity: float = OPACITY,
    ) -> Figure:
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

    @staticmethod
    def join(parts: Iterable[Explanation], most: int) -> Explanation:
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
            for name in TENSORS
            if (value := getattr(first, name)) is not None
        }
        lists: dict[str, list[Any]] = {name: [] for name in PER_IMAGE}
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
        tensors = {name: value for name in TENSORS if (value := getattr(self, name)) is not None}
        tensors |= {f"photo.{i}": torch.from_numpy(photo) for i, photo in enumerate(self.photos)}
        fields = {name: getattr(self, name) for name in (*_SHARED, "sources")}
        fields["geometry"] = [asdict(geometry) for geometry in self.geometry]
        if self.answer:
            fields["answer"] = asdict(self.answer)
        save_tensors(path, "explanation", VERSION, tensors, fields)

    @classmethod
    def load(cls, path: PathLike) -> Explanation:
        tensors, fields = load_tensors(path, "explanation", VERSION)
        with failing_as(f"{path} is damaged", KeyError, TypeError):
            fields |= {name: tuple(fields[name]) for name in ("names", "sources")}
            fields["geometry"] = tuple(map(Geometry.from_dict, fields["geometry"]))
            if "answer" in fields:
                fields["answer"] = Answer.from_dict(fields["answer"])
            photos = [tensors.pop(f"photo.{i}").numpy() for i in range(len(fields["sources"]))]
            return cls(**{"versus": None, **tensors, **fields}, photos=tuple(photos))
