"""Measuring which part of a photo each tile, crop or overview of a processor's output shows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bicam.errors import BicamError
from bicam.images.geometry import Box
from bicam.images.locating import ramps, read_ramps


@final
@dataclass(frozen=True, eq=False)
class Views:
    """A processor's pixels, taken as a stack of pictures of one size.

    A list of flat patches, as for a native resolution, is one picture with a pixel per patch.
    """

    boxes: tuple[Box | None, ...]
    """The part of the photo that each shows. None for one that is all padding."""
    size: tuple[int, int]
    cells: Tensor | None = None
    """For a list of patches, each one's pixel, counted by rows."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.boxes), 1, *self.size

    def like(self, pixels: Tensor, values: Tensor) -> Tensor:
        """Values of this `shape`, laid out so that they broadcast against the `pixels`."""
        if self.cells is None:
            return values.view(*pixels.shape[:-3], 1, *self.size)
        return values.flatten()[self.cells].view(*pixels.shape[:-1], 1)


def measure_views(run: Callable[[Image.Image], Tensor], height: int, width: int) -> Views:
    """For a photo of this size, by running the processor on ramps."""
    outputs, are_patches = [], False
    for levels in ramps(height, width):
        pixels = run(Image.fromarray(levels).convert("RGB")).float()
        are_patches = pixels.ndim < 4
        grey = pixels.mean(-1).flatten() if are_patches else pixels.mean(-3).flatten(0, -3)
        outputs.append(grey.numpy())
    stacks, cells = np.stack(outputs, 1), None
    if are_patches:
        rows, cols = _rows_and_columns(*outputs)
        stacks = np.full((1, 4, rows.max() + 1, cols.max() + 1), np.nan)
        stacks[0][:, rows, cols] = outputs
        cells = torch.from_numpy(rows * stacks.shape[3] + cols)
    boxes = tuple(read_ramps(list(stack), height, width) for stack in stacks)
    if not any(boxes) or (cells is not None and len(cells) != stacks[0, 0].size):
        raise BicamError(
            f"cannot find where the processor's output lies in a {width} x {height} photo: the "
            "photo is too small or too narrow, or the processor flips it or pads its patches"
        )
    return Views(boxes, stacks.shape[2:], cells)


def _rows_and_columns(
    black: np.ndarray, white: np.ndarray, falling: np.ndarray, rising: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of each patch, from its mean brightness. Padding is the same in all four."""
    span = np.where(white == black, np.inf, white - black)
    falling, rising = (falling - black) / span, (rising - black) / span
    return _ranks(falling - rising), _ranks(falling + rising)


def _ranks(places: np.ndarray) -> np.ndarray:
    """Number the clusters of evenly spaced places."""
    order = places.argsort()
    gaps = np.diff(places[order], prepend=places.min())
    return (gaps > gaps.max() / 2).cumsum()[order.argsort()]
