"""Fitting a regular grid to the boxes of pixels that the tokens stem from."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bicam.tracing.places.boxes import corners
from bicam.tracing.places.grids import Axis, Grid, TokenMap


class Irregular(Exception):
    """The tokens' boxes form no grid."""


def locate(boxes: Tensor, shape: Sequence[int], seen: Tensor | None) -> TokenMap | None:
    """From each token's box, for input of this shape. None if the tokens have no places.

    A token that spans all the others, such as their mean, has no place either. `seen` holds the
    boxes of all that the model takes in.
    """
    boxes = boxes.flatten()
    image, top, left, bottom, right = (side.numpy() for side in corners(boxes, shape))
    if not (placed := (boxes != 0).numpy()).any():
        return None
    placed &= ~(
        (top == top[placed].min())
        & (left == left[placed].min())
        & (bottom == bottom[placed].max())
        & (right == right[placed].max())
    )
    if not placed.any():
        return None
    down, rows = _axis(top[placed], bottom[placed], shape[2])
    across, cols = _axis(*_in_columns(rows, left[placed], right[placed], shape[3]), shape[3])
    if seen is not None and len(seen := seen[(seen != 0) & seen.real.isfinite()]):
        bounds = corners(seen, shape)
        down = _seeing(down, int(bounds.top.min()), int(bounds.bottom.max()))
        across = _seeing(across, int(bounds.left.min()), int(bounds.right.max()))
    grid = Grid(down, across)
    if grid.size == 1:
        return None
    cells = np.full(len(boxes), grid.size)
    cells[placed] = rows * across.cells + cols
    for outer in _divisors(len(cells) // shape[0]):
        each_cell, each_image, has_place = (
            values.reshape(outer, shape[0], -1).swapaxes(0, 1).reshape(shape[0], -1)
            for values in (cells, image, placed)
        )
        belongs = (each_image == np.arange(shape[0])[:, None]) | ~has_place
        if belongs.all() and (each_cell == each_cell[0]).all():
            return TokenMap(grid, torch.from_numpy(each_cell[0].copy()), outer)
    raise Irregular


def _in_columns(
    rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, side: int
) -> tuple[np.ndarray, np.ndarray]:
    """Spans that nearly coincide, but never within one row, become the part that they share.

    A box knows only its first and last pixel, so a token that is no rectangle, such as a patch
    with shifted copies, gets a slightly other span in the outer rows.
    """
    spans, span = np.unique(starts * (side + 1) + ends, return_inverse=True)
    first, last = np.divmod(spans, side + 1)
    shared = np.minimum(last[1:], last[:-1]) - first[1:]
    both = np.maximum(last[1:], last[:-1]) - first[:-1]
    is_new = np.r_[True, 3 * shared < 2 * both]
    column = (is_new.cumsum() - 1)[span]
    if len(np.unique(rows * len(spans) + column)) < len(np.unique(rows * len(spans) + span)):
        return starts, ends
    at = is_new.nonzero()[0]
    return np.maximum.reduceat(first, at)[column], np.minimum.reduceat(last, at)[column]


def _seeing(axis: Axis, start: int, end: int) -> Axis:
    before, after = np.clip([axis.start - start, end - axis.end], 0, axis.pitch).tolist()
    return axis._replace(before=before, after=after)


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _axis(starts: np.ndarray, ends: np.ndarray, side: int) -> tuple[Axis, np.ndarray]:
    """The axis that these spans form, and each one's cell.

    It is fitted to the borders between the spans, since the image may cut the outer two short.
    """
    spans, cell = np.unique(starts * (side + 1) + ends, return_inverse=True)
    starts, ends = np.divmod(spans, side + 1)
    count, borders = len(spans), (ends[:-1] + starts[1:]) / 2
    if (ends <= starts).any() or (np.diff(starts + ends) <= 0).any():
        raise Irregular
    if count == 1:
        return Axis(1, float(starts[0]), float(ends[0] - starts[0])), cell
    if count == 2:
        pitch = float(max(starts[1] - starts[0], ends[1] - ends[0]))
    else:
        pitch = float(borders[-1] - borders[0]) / (count - 2)
    offsets = borders - pitch * np.arange(1, count)
    if np.ptp(offsets) > max(1.0, 0.7 * pitch):
        raise Irregular
    start = float(offsets.mean())
    slack = max(1.5, pitch / 4)
    if np.ptp(offsets) and abs(start) <= slack and abs(start + count * pitch - side) <= slack:
        start, pitch = 0.0, side / count  # A resized image, whose spans are rounded to pixels.
    return Axis(count, start, pitch), cell
