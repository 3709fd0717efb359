"""A finished pass, and the backward passes that turn it into maps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import final

import torch
from torch import Tensor

from bicam.tracing.passes.general import Layer
from bicam.tracing.passes.many import Read, by_cell, by_class, gradients
from bicam.tracing.places.grids import Grid


@final
@dataclass
class PassResult:
    """The model's columns, still in the graph, and what was kept of each chosen site."""

    logits: Tensor
    layers: list[Layer]
    is_fast: bool = False
    """Whether the graph is only a few rows wide, so that many classes can go back together."""

    @cached_property
    def grid(self) -> Grid:
        """The finest of the layers' grids, on which the map lies."""
        return max((layer.site.grid for layer in self.layers), key=lambda grid: grid.size)

    def total(self, maps: Iterable[Tensor]) -> Tensor:
        """Sum one map per layer, each on its own site's grid."""
        pairs = zip(self.layers, maps, strict=True)
        return self._sum((layer.site.grid, values) for layer, values in pairs)

    def token_terms(self, tokens: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
        """Each token . its gradient, summed over the layers' `input`s or `result`s."""
        terms = []
        for layer, each, gradient in zip(self.layers, tokens, gradients, strict=True):
            block = layer.site.block
            assert block is not None
            term = (each.detach().float() * gradient).sum(block.channels)
            terms.append((block.tokens.grid, block.paint(term)))
        return self._sum(terms)

    def _sum(self, maps: Iterable[tuple[Grid, Tensor]]) -> Tensor:
        first, *rest = (grid.move(values, self.grid) for grid, values in maps)
        return sum((values.to(first.device) for values in rest), first)

    def maps(self, scores: Tensor, read: Read, at: Sequence[Tensor] | None = None) -> Tensor:
        """`[images, classes, rows, cols]`, by one backward pass per class.

        `read` turns the gradients at each layer's output (or `at` other tensors) into a map.
        """
        at = [layer.output for layer in self.layers] if at is None else at
        with torch.autocast(scores.device.type, enabled=False):
            maps = [read(gradients(score.sum(), at)).detach() for score in scores.unbind(1)]
        return torch.stack(maps, dim=1)

    def linear_maps(self, scores: Tensor, read: Read, at: Sequence[Tensor] | None = None) -> Tensor:
        """As `maps`, for a `read` that is linear in the gradients.

        On the fast path many classes go back together, so there `read` must allow a leading axis.
        With more classes than cells, the cells go forward instead, at a cost that does not grow
        with the head.
        """
        at = [layer.output for layer in self.layers] if at is None else at
        classes = scores.shape[1]
        with torch.autocast(scores.device.type, enabled=False):
            if classes > self.grid.size:
                maps = by_cell(scores, at, read, self.is_fast)
                if maps is not None:
                    return maps
            if self.is_fast and classes > 1:
                return by_class(scores, at, read)
        return self.maps(scores, read, at)
