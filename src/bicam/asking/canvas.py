"""One grid over the photo, on which the maps of its tiles and its overview add up."""

from collections.abc import Iterable, Sequence
from typing import final

import torch
from torch import Tensor

from bicam.images import Box, Geometry, Views
from bicam.images.blurring import blurred
from bicam.tracing import Axis, Grid

_SNAP = 0.25
"""A measured edge within this share of a cell of the photo's edge, or of a cell's, lies on it."""


def covering(grids: Iterable[Grid]) -> Grid:
    """The grid that spans all of these, with the cells of the finest."""
    return Grid(*map(_spanning, zip(*grids, strict=True)))


def _spanning(axes: Sequence[Axis]) -> Axis:
    start, end = min(axis.start for axis in axes), max(axis.end for axis in axes)
    finest = min(axis.pitch for axis in axes)
    alike = [axis.pitch for axis in axes if axis.pitch < 1.1 * finest]  # Each has its own error.
    cells = round((end - start) * len(alike) / sum(alike))
    return Axis(cells, start, (end - start) / cells)


def _snapped(axis: Axis, lines: Axis) -> Axis:
    def snap(edge: float) -> float:
        line = lines.start + lines.pitch * round((edge - lines.start) / lines.pitch)
        return line if abs(edge - line) < _SNAP * min(axis.pitch, lines.pitch) else edge

    start, end = snap(axis.start), snap(axis.end)
    return Axis(axis.cells, start, (end - start) / axis.cells)


@final
class Canvas:
    """For maps that lie on this grid of each view, in a photo of this height and width."""

    def __init__(self, views: Views, grid: Grid, size: tuple[int, int]) -> None:
        photo = [Axis(1, 0, side) for side in size]
        parts = {
            number: Grid(*map(_snapped, _in_photo(grid, views.size, box), photo, strict=True))
            for number, box in enumerate(views.boxes)
            if box
        }
        self.grid = down, across = covering(parts.values())
        self._parts = {
            n: Grid(*map(_snapped, part, self.grid, strict=True)) for n, part in parts.items()
        }
        tall, wide = down.end - down.start, across.end - across.start
        self.geometry = Geometry(size, Box(down.start, across.start, tall, wide))

    def paint(self, maps: Tensor, smoothing: float = 0.0) -> Tensor:
        """`[views, rows, cols]` to one map. Each is blurred by so many of its own cells."""
        total = torch.zeros(self.grid.shape)
        for number, part in self._parts.items():
            moved = part.move(maps[number].cpu(), self.grid)
            if smoothing:
                pairs = zip(part, self.grid, strict=True)
                down, across = (smoothing * own.pitch / onto.pitch for own, onto in pairs)
                moved = blurred(moved, down, across)
            total += moved
        return total


def _in_photo(grid: Grid, size: tuple[int, int], box: Box) -> Grid:
    down, across = box.height / size[0], box.width / size[1]
    return Grid(
        Axis(grid.down.cells, box.top + down * grid.down.start, down * grid.down.pitch),
        Axis(grid.across.cells, box.left + across * grid.across.start, across * grid.across.pitch),
    )
