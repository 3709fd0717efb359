"""The maps of many classes at once, where a map is linear in the gradients.

With a seed `s` of one weight per class, `read(backward(s)) = sum over c of s[c] * map[c]`. So a
one-hot `s` gives a class's map, and a cell's derivative by `s` gives that cell for every class.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bicam.errors import is_out_of_memory

Read = Callable[[Sequence[Tensor]], Tensor]
"""From the gradients at some tensors to a map `[images, rows, cols]`."""

_log = logging.getLogger("bicam")
_MOST_SEEDS = 256
_NUMBERS_ON_CPU, _NUMBERS_ON_GPU = 2**19, 2**24
"""The size of one layer's gradients for all the seeds that go together."""


def gradients(of: Any, at: Any, seed: Any = None) -> tuple[Tensor, ...]:
    """One backward pass that keeps the graph for the next. What is not reached gets zeros."""
    return torch.autograd.grad(of, at, seed, retain_graph=True, materialize_grads=True)


def agrees(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Whether two ways to one result differ only by the rounding of a model of this dtype."""
    tolerance = 2e-3 if dtype in (torch.float32, torch.float64) else 0.15
    return bool((got - wanted).float().norm() <= tolerance * wanted.float().norm())


def by_class(scores: Tensor, at: Sequence[Tensor], read: Read) -> Tensor:
    """`[images, classes, rows, cols]`. `read` must allow a leading axis on the gradients."""
    back = torch.func.vmap(lambda seed: gradients(scores, at, seed))
    maps = [read(back(seeds)) for seeds in _one_hots(scores.shape[1], scores, at)]
    return torch.cat(maps).movedim(0, 1)


def by_cell(scores: Tensor, at: Sequence[Tensor], read: Read, is_fast: bool) -> Tensor | None:
    """As `by_class`, at a cost that does not grow with the classes.

    It differentiates the backward pass. None for a model whose own code does not allow that.
    """
    weights = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0))
    seed = weights.to(scores).requires_grad_()
    try:
        with torch.enable_grad():
            pulled = torch.autograd.grad(
                scores, at, seed, create_graph=True, materialize_grads=True
            )
            mixture = read(pulled)
            cells = mixture.flatten(1)
        parts = []
        for chosen in _one_hots(cells.shape[1], cells, at):
            if is_fast:  # Under vmap, `read` would copy all of `V` for each cell's few rows.
                slots = [each.new_zeros(len(chosen), *each.shape).requires_grad_() for each in at]
                tangents = gradients(read(slots).flatten(2), slots, chosen)
                parts.append(_for_seed(pulled, seed, tangents))
            else:
                parts.append(_for_seed(cells, seed, chosen))
        columns = torch.cat(parts)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        _log.info("each class takes a backward pass: differentiating it failed with %r", error)
        return None
    remixed = (columns * seed.detach()).sum(2).T
    if not agrees(remixed, cells.detach(), at[0].dtype):
        _log.info("each class takes a backward pass: differentiating it gives other maps")
        return None
    return columns.movedim(0, 2).unflatten(2, mixture.shape[1:])


def _for_seed(of: Any, seed: Tensor, weights: Any) -> Tensor:
    """The gradient at the seed, for each entry along the first axis of `weights`."""
    return torch.func.vmap(lambda each: gradients(of, seed, each)[0])(weights)


def _one_hots(count: int, like: Tensor, at: Sequence[Tensor]) -> Iterable[Tensor]:
    """The identity matrix in chunks of `[chunk, images, count]`."""
    numbers = _NUMBERS_ON_CPU if like.is_cpu else _NUMBERS_ON_GPU
    size = min(_MOST_SEEDS, max(1, numbers // max(each.numel() for each in at)))
    for chunk in torch.eye(count, device=like.device, dtype=like.dtype).split(size):
        yield chunk[:, None].expand(-1, len(like), -1)
