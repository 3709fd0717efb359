"""Where each token lies: a regular grid over the input, and each token's cell in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, final

import numpy as np
import torch
from torch import Tensor


class Axis(NamedTuple):
    """`cells` equal steps of `pitch` pixels from `start`, which may lie outside the input."""

    cells: int
    start: float
    pitch: float
    before: float = 0.0
    after: float = 0.0
    """How many more pixels the model sees at each end, where its patches overlap."""

    @property
    def end(self) -> float:
        return self.start + self.cells * self.pitch


class Grid(NamedTuple):
    down: Axis
    across: Axis

    @classmethod
    def of_pixels(cls, shape: Sequence[int]) -> Grid:
        """One cell for each pixel."""
        return cls(*(Axis(side, start=0.0, pitch=1.0) for side in shape))

    @property
    def shape(self) -> tuple[int, int]:
        return self.down.cells, self.across.cells

    @property
    def size(self) -> int:
        return self.down.cells * self.across.cells

    def move(self, maps: Tensor, onto: Grid) -> Tensor:
        """Share each cell's value among the cells that it overlaps, keeping the total."""
        if onto == self:
            return maps
        down, across = (_overlaps(*axes).to(maps) for axes in zip(self, onto, strict=True))
        return down @ maps @ across.T


@lru_cache(maxsize=256)
def _overlaps(source: Axis, target: Axis) -> Tensor:
    old, new = (a.start + a.pitch * np.arange(a.cells + 1) for a in (source, target))
    shared = np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])
    shared = shared.clip(min=0)
    with torch.inference_mode(False):
        return torch.from_numpy(shared / shared.sum(0).clip(min=1e-9)).float()


@final
@dataclass(frozen=True, eq=False)
class TokenMap:
    """Each of one image's tokens' cell, counted by rows; `grid.size` for a token with no place."""

    grid: Grid
    cells: Tensor
    outer: int
    """In the model's own tensor, the image axis lies inside this many other entries."""
    _run: slice | None = field(init=False)
    """The tokens that are the cells in order, if that is all there is to it."""

    def __post_init__(self) -> None:
        placed = self.placed.nonzero()[:, 0]
        run = slice(int(placed[0]), int(placed[-1]) + 1)
        in_order = torch.equal(self.cells[run], torch.arange(self.grid.size))
        object.__setattr__(self, "_run", run if in_order else None)

    @property
    def placed(self) -> Tensor:
        return self.cells < self.grid.size

    def same_as(self, other: TokenMap) -> bool:
        return self.grid == other.grid and torch.equal(self.cells, other.cells)

    def without_heads(self, keys: int) -> tuple[TokenMap, int]:
        """The map that heads share, and their number: the groups of keys in a row that agree."""
        by_group = self.cells.view(-1, keys)
        heads = math.gcd(*by_group.unique_consecutive(dim=0, return_counts=True)[1].tolist())
        return TokenMap(self.grid, by_group[::heads].flatten(), 1), heads

    def paint(self, values: Tensor) -> Tensor:
        """`[..., images, tokens]` to `[..., images, rows, cols]`. Tokens of one cell add up."""
        if self._run:
            return values[..., self._run].unflatten(-1, self.grid.shape)
        totals = values.new_zeros(*values.shape[:-1], self.grid.size + 1)
        totals = totals.index_add(-1, self.cells.to(values.device), values)
        return totals[..., :-1].unflatten(-1, self.grid.shape)

    def by_image(self, values: Tensor) -> Tensor:
        """One value per token, laid out as the model's tensor is, to `[images, tokens]`."""
        inner = len(self.cells) // self.outer
        return values.reshape(self.outer, -1, inner).transpose(0, 1).flatten(1)
