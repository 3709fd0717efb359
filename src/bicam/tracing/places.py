"""Which patch each of a layer's tokens stands for."""

from dataclasses import dataclass
from functools import lru_cache
from typing import final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.models import Windows


@final
@dataclass(frozen=True)
class Place:
    """A layer's patch grid. A cell is `merged` patches wide, and `prefix` tokens come first."""

    grid: tuple[int, int]
    prefix: int = 0
    merged: int = 1
    windows: Windows | None = None

    def paint(self, values: Tensor) -> Tensor:
        """One value per key, `[..., images x windows, keys]`, to `[..., images, rows, cols]`."""
        if self.windows:
            order, _, count = _partition(self.windows, values.device)
            values = values.unflatten(-2, (-1, count)).flatten(-2)[..., order]
        return values[..., self.prefix :].unflatten(-1, self.grid)

    def paint_tokens(self, values: Tensor) -> Tensor:
        """One value per token outside any windows, `[images, tokens]`, on the grid."""
        return values[:, self.prefix :].unflatten(1, self.grid)

    def refine(self, values: Tensor, onto: "Place") -> Tensor:
        """Share each cell's value among the finer cells that it covers, keeping the total."""
        if (factor := self.merged // onto.merged) == 1:
            return values
        for axis, length in zip((-2, -1), onto.grid, strict=True):
            parent = torch.arange(length, device=values.device) // factor
            siblings = (length - parent * factor).clamp(max=factor)
            values = (values.movedim(axis, -1)[..., parent] / siblings).movedim(-1, axis)
        return values

    def shift_mask(self, device: torch.device) -> Tensor | None:
        """What Swin adds to the scores to part wrapped-around tokens: `[windows, 1, n, n]`."""
        if self.windows and any(self.windows.shift):
            return _partition(self.windows, device)[1]
        return None


@lru_cache(maxsize=64)
def _partition(windows: Windows, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """Each cell's position in the flattened windows, the shift mask, and the window count."""
    (rows, cols), (high, wide), (down, across) = windows.grid, windows.size, windows.shift

    def pad(cells: Tensor) -> Tensor:
        return F.pad(cells, (0, -cols % wide, 0, -rows % high), value=rows * cols)

    def roll(cells: Tensor) -> Tensor:
        return cells.roll((-down, -across), (0, 1))

    def cut(cells: Tensor) -> Tensor:
        tiles = cells.unflatten(1, (-1, wide)).unflatten(0, (-1, high))
        return tiles.transpose(1, 2).reshape(-1, high * wide)

    cells = torch.arange(rows * cols).view(rows, cols)
    cells = roll(pad(cells)) if windows.pads_first else pad(roll(cells))
    region = torch.zeros_like(cells)
    region[len(region) - down :] += 1
    region[:, region.shape[1] - across :] += 2
    region = cut(region)
    mask = -100.0 * (region[:, None, :, None] != region[:, None, None, :])
    order = cut(cells).flatten().argsort()[: rows * cols]
    return order.to(device), mask.to(device), len(region)
