"""Boxes of input pixels, one for each number of a tensor, and how operations change them.

A batch's pixels are counted from 1, row by row and image by image. A box is one complex number:
its real part is its last pixel, and its imaginary part its first, counted backwards from the
end. So a larger part is a larger box, a union is a maximum, zero (the padding of any operation)
is no box at all, and whatever only moves numbers about moves boxes too. A tensor of boxes has
length 1 along each axis over which they do not vary.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NOWHERE = torch.tensor(0j)
LOST = torch.tensor(complex(torch.inf, torch.inf))
"""After an operation that cannot be followed: it could be anywhere."""


class Corners(NamedTuple):
    """Each box's image and its pixel bounds; `bottom` and `right` lie just outside it."""

    image: Tensor
    top: Tensor
    left: Tensor
    bottom: Tensor
    right: Tensor


def of_pixels(shape: Sequence[int]) -> Tensor:
    """For input `[images, channels, H, W]`."""
    images, _, height, width = shape
    count = images * height * width
    exact = torch.float32 if count < 2**24 else torch.float64
    last = torch.arange(1, count + 1, dtype=exact).view(images, 1, height, width)
    return torch.complex(last, count + 1 - last)


def corners(boxes: Tensor, shape: Sequence[int]) -> Corners:
    images, _, height, width = shape
    first, last = images * height * width - boxes.imag.long(), boxes.real.long() - 1
    top, bottom = (pixel // width % height for pixel in (first, last))
    return Corners(first // (height * width), top, first % width, bottom + 1, last % width + 1)


def compact(boxes: Tensor) -> Tensor:
    for axis in reversed(range(boxes.ndim)):
        if boxes.shape[axis] > 1:
            first = boxes.narrow(axis, 0, 1)
            repeats = boxes.stride(axis) == 0 or (
                torch.equal(first, boxes.narrow(axis, -1, 1))  # The quick test comes first.
                and torch.equal(first.expand_as(boxes), boxes)
            )
            boxes = first if repeats else boxes
    return boxes


def reshape(boxes: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    if boxes.ndim and len(new) and boxes.shape[-1] == 1 and old[-1] == new[-1]:
        old, new = (*old[:-1], 1), (*new[:-1], 1)  # Channels need not be spelled out.
    return boxes.expand(*old).reshape(*new) if len(new) else boxes.reshape(())


def union(boxes: Tensor, axes: Sequence[int]) -> Tensor:
    axes = [axis % boxes.ndim for axis in axes if boxes.shape[axis] > 1]
    return torch.view_as_complex(torch.view_as_real(boxes).amax(axes, True)) if axes else boxes


def meet(a: Tensor, b: Tensor) -> Tensor:
    """Where two numbers are added or multiplied: the inner of two nested boxes, else their union.

    So a token stays in its place when it is scaled by, or added to, something more global.
    """
    if a is b or (a.shape == b.shape and torch.equal(a, b)):
        return a
    x, y = torch.broadcast_tensors(torch.view_as_real(a), torch.view_as_real(b.to(a.dtype)))
    inner, outer = torch.minimum(x, y), torch.maximum(x, y)
    nested = ((x <= y).all(-1, True) | (x >= y).all(-1, True)) & (inner > 0)
    return compact(torch.view_as_complex(torch.where(nested, inner, outer).contiguous()))


def slide(boxes: Tensor, axis: int, count: int, kernel: int, stride: int, padding: int) -> Tensor:
    """After a convolution or a pool along one axis, each output has the core of its window.

    A core is centred on its window and at most a stride wide, so cores stay apart however far
    the windows overlap.
    """
    if boxes.shape[axis] == 1:
        return boxes
    width = min(kernel, stride)
    if (kernel - width) % 2:
        width += 1 if width == 1 else -1
    start = (kernel - width) // 2 - padding
    parts = torch.view_as_real(boxes).movedim(axis % boxes.ndim, -1)
    end = start + (count - 1) * stride + width
    cores = F.pad(parts, (-start, end - parts.shape[-1])).unfold(-1, width, stride).amax(-1)
    return torch.view_as_complex(cores.movedim(-1, axis % boxes.ndim).contiguous())


def resize(boxes: Tensor, axis: int, count: int) -> Tensor:
    if boxes.shape[axis] in (1, count):
        return boxes
    parts = torch.view_as_real(boxes).movedim(axis, -1)
    resized = F.adaptive_max_pool1d(parts.flatten(0, -2), count).unflatten(0, parts.shape[:-1])
    return torch.view_as_complex(resized.movedim(-1, axis).contiguous())


def covered(boxes: Tensor, axis: int, count: int, kernel: int, stride: int, padding: int) -> Tensor:
    """The inputs that some window holds: all but a remainder at the end."""
    return boxes.narrow(axis, 0, min(boxes.shape[axis], (count - 1) * stride + kernel - padding))
