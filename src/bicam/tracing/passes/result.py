"""A finished pass, and the backward passes that turn it into maps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, final

import torch
from torch import Tensor

from bicam.tracing.passes.general import Layer
from bicam.tracing.places.grids import Grid

Read = Callable[[Sequence[Tensor]], Tensor]
_CHUNK = 256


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

    def linear_maps(self, scores: Tensor, read: Read) -> Tensor:
        """As `maps`, for a `read` that is linear and allows a leading axis on the gradients.

        On the fast path many classes go back together. With more classes than patches, the
        patches go forward instead, so the cost does not grow with the head.
        """
        if not self.is_fast or scores.shape[1] == 1:
            return self.maps(scores, read)
        outputs = [layer.output for layer in self.layers]
        with torch.autocast(scores.device.type, enabled=False):
            if scores.shape[1] > self.grid.size:
                return _by_patch(scores, outputs, read, self.grid)
            back = torch.func.vmap(lambda seed: gradients(scores, outputs, seed))
            maps = [read(back(seeds)) for seeds in _one_hots(scores, scores.shape[1])]
        return torch.cat(maps).movedim(0, 1)


def gradients(of: Any, at: Any, seed: Any = None) -> tuple[Tensor, ...]:
    """One backward pass that keeps the graph for the next. What is not reached gets zeros."""
    return torch.autograd.grad(of, at, seed, retain_graph=True, materialize_grads=True)


def _one_hots(like: Tensor, count: int) -> Iterable[Tensor]:
    """The identity matrix in chunks of `[chunk, images, count]`."""
    for chunk in torch.eye(count, device=like.device).split(_CHUNK):
        yield chunk[:, None].expand(-1, len(like), -1)


def _by_patch(scores: Tensor, outputs: list[Tensor], read: Read, grid: Grid) -> Tensor:
    """The map is linear in the seed, so differentiating the backward pass runs it forwards."""
    seed = torch.zeros_like(scores, requires_grad=True)
    pulled = torch.autograd.grad(scores, outputs, seed, create_graph=True)
    push = torch.func.vmap(lambda tangents: gradients(pulled, seed, tangents)[0])
    columns = []
    for patches in _one_hots(scores, grid.size):
        slots = [o.new_zeros(len(patches), *o.shape, requires_grad=True) for o in outputs]
        columns.append(push(torch.autograd.grad(read(slots).flatten(2), slots, patches)))
    return torch.cat(columns).detach().movedim(0, 2).unflatten(2, grid.shape)
