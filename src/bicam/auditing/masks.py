"""Where a pattern lies: in cells, in the model's input, in the photo, and in a stored row."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.images import Geometry
from bicam.tracing import Grid

Corners = tuple[int, int, int, int]
"""Left, top, right and bottom."""
_STORED_SIDE = 56
_NEIGHBOURS = np.ones((3, 3), bool)


def grown(start: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """`start`, and the allowed cells that are joined to it by sides or corners."""
    from scipy import ndimage

    return ndimage.binary_propagation(start, _NEIGHBOURS, allowed)


def with_rim(cells: np.ndarray) -> np.ndarray:
    """The cells and their neighbours, since a mark seldom ends where a cell does."""
    from scipy import ndimage

    return ndimage.binary_dilation(cells, _NEIGHBOURS)


def as_pixels(cells: np.ndarray, grid: Grid, shape: Sequence[int]) -> Tensor:
    """The pixels that these cells cover, in model input of this shape."""
    return grid.move(torch.from_numpy(cells).float(), Grid.of_pixels(shape)) > 0


def corners(mask: Tensor, geometry: Geometry) -> Corners:
    """Of a mask on the model's input, in the upright photo."""
    spans = []
    for axis in (0, 1):
        at = mask.any(1 - axis).nonzero()[:, 0].tolist() or [0, mask.shape[axis] - 1]
        ends = np.array([at[0], at[-1] + 1]) / mask.shape[axis] * geometry.view[axis + 2]
        start, end = (geometry.view[axis] + ends).round().astype(int).tolist()
        start = min(max(start, 0), geometry.size[axis] - 1)
        spans.append((start, min(max(end, start + 1), geometry.size[axis])))
    (top, bottom), (left, right) = spans
    return left, top, right, bottom


def packed(mask: Tensor) -> bytes:
    small = F.interpolate(
        mask[None, None].float(), (_STORED_SIDE, _STORED_SIDE), mode="nearest-exact"
    )
    return np.packbits(small.bool().cpu().numpy()).tobytes()


def unpacked(mask: bytes) -> np.ndarray:
    """A row's mask, as a square that stands for the model's input."""
    return np.unpackbits(np.frombuffer(mask, np.uint8)).reshape(_STORED_SIDE, _STORED_SIDE) > 0
