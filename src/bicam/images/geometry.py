"""Where a map lies on its photo."""

from dataclasses import dataclass, replace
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
    It reaches beyond the photo where the preprocessing pads.

    The patch grid starts at the view's corner and spans `extent` times its height and width:
    more than 1 where the model pads its input, and less where it drops a remainder.
    """

    size: tuple[int, int]
    view: Box
    extent: tuple[float, float] = (1.0, 1.0)

    @classmethod
    def whole(cls, height: int, width: int) -> "Geometry":
        return cls((height, width), Box(0, 0, height, width))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Geometry":
        return cls(tuple(fields["size"]), Box(*fields["view"]), tuple(fields["extent"]))

    @property
    def grid(self) -> Box:
        top, left, height, width = self.view
        return Box(top, left, height * self.extent[0], width * self.extent[1])

    @property
    def seen(self) -> Box:
        """The part of the photo that reached a patch."""
        return replace(self, extent=(min(self.extent[0], 1), min(self.extent[1], 1))).grid

    def project(self, values: np.ndarray, shape: tuple[int, int] | None = None) -> np.ndarray:
        """Upsample a map bilinearly onto the photo (or a copy of this `shape`); zero if unseen."""
        down, across = (
            self._weights(axis, values.shape[axis - 2], (shape or self.size)[axis])
            for axis in (0, 1)
        )
        return down @ values @ across.T

    def _weights(self, axis: int, cells: int, pixels: int) -> np.ndarray:
        offset = (np.arange(pixels) + 0.5) * self.size[axis] / pixels - self.view[axis]
        cell = np.clip(offset / self.grid[axis + 2] * cells - 0.5, 0, cells - 1)
        weights = np.clip(1 - np.abs(cell[:, None] - np.arange(cells)), 0, None)
        seen = (offset >= 0) & (offset <= self.seen[axis + 2])
        return (weights * seen[:, None]).astype(np.float32)
