"""Where a map lies on its photo."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np


class Box(NamedTuple):
    """A rectangle in the upright photo's pixels."""

    top: float
    left: float
    height: float
    width: float

    @property
    def corners(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom, as Pillow takes them."""
        return self.left, self.top, self.left + self.width, self.top + self.height


@final
@dataclass(frozen=True)
class Geometry:
    """`size` is the upright photo's height and width, and `view` the part fed to the model.

    The view reaches beyond the photo where the preprocessing pads.
    The other fields are shares of the view's height and width. The patch grid starts at `offset`
    and spans `extent`: more than 1 where the model pads its input, and less where it crops it.
    A model whose patches overlap also sees a `border` around the grid: above, left,
    below and right.
    """

    size: tuple[int, int]
    view: Box
    extent: tuple[float, float] = (1.0, 1.0)
    offset: tuple[float, float] = (0.0, 0.0)
    border: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)

    @classmethod
    def whole(cls, height: int, width: int) -> Geometry:
        return cls((height, width), Box(0, 0, height, width))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Geometry:
        pairs: dict[str, Any] = {name: tuple(pair) for name, pair in fields.items()}
        pairs["view"] = Box(*fields["view"])
        return cls(**pairs)

    @property
    def grid(self) -> Box:
        return self._part(np.array(self.offset), np.add(self.offset, self.extent))

    @property
    def seen(self) -> Box:
        """The part of the photo that reached a patch."""
        start, end = np.array(self.offset), np.add(self.offset, self.extent)
        return self._part((start - self.border[:2]).clip(0, 1), (end + self.border[2:]).clip(0, 1))

    def _part(self, start: np.ndarray, end: np.ndarray) -> Box:
        corner, sides = np.array(self.view[:2]), np.array(self.view[2:])
        return Box(*(corner + start * sides).tolist(), *((end - start) * sides).tolist())

    def cells(self, shape: Sequence[int], grid: Sequence[int]) -> list[np.ndarray]:
        """For model input of this `shape`, the nearest cell of each row and of each column."""
        found = []
        for pixels, cells, offset, extent in zip(
            shape, grid, self.offset, self.extent, strict=True
        ):
            position = (np.arange(pixels) + 0.5 - offset * pixels) * cells / (pixels * extent)
            found.append(position.clip(0, cells - 1).astype(int))
        return found

    def project(self, values: np.ndarray, shape: tuple[int, int] | None = None) -> np.ndarray:
        """Upsample a map bilinearly onto the photo (or a copy of this `shape`); zero if unseen."""
        down, across = (
            self._weights(axis, values.shape[axis - 2], (shape or self.size)[axis])
            for axis in (0, 1)
        )
        return down @ values @ across.T

    def _weights(self, axis: int, cells: int, pixels: int) -> np.ndarray:
        grid, seen = self.grid, self.seen
        position = (np.arange(pixels) + 0.5) * self.size[axis] / pixels
        cell = np.clip((position - grid[axis]) / grid[axis + 2] * cells - 0.5, 0, cells - 1)
        weights = np.clip(1 - np.abs(cell[:, None] - np.arange(cells)), 0, None)
        is_seen = (position >= seen[axis]) & (position <= seen[axis] + seen[axis + 2])
        return (weights * is_seen[:, None]).astype(np.float32)
