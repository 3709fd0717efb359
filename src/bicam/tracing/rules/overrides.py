"""Tensors that keep their values and get another backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Linearised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: list[Tensor], pull: Callable[[Tensor], Tensor]) -> Any:
        ctx.pull = pull
        return value[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.pull(gradients[0]), None, None


def linearised(x: Tensor, value: Tensor, pull: Callable[[Tensor], Tensor]) -> Tensor:
    """`value`, as a function of `x` whose backward pass is `pull`."""
    return _Linearised.apply(x, [value], pull)


def damped(x: Tensor, share: Tensor | float) -> Tensor:
    """`x`, with that share of its gradient: `share * x + (1 - share) * sg(x)`."""
    if not x.requires_grad or (isinstance(share, float) and share == 1):
        return x
    if isinstance(share, float) and share == 0:
        return x.detach()
    return linearised(x, x.detach(), lambda gradient: gradient * share)


def as_leaf(output: Tensor) -> tuple[Tensor, Tensor]:
    """A leaf, and the same values for the model, which may change them in place."""
    leaf = output.detach().requires_grad_()
    return leaf, linearised(leaf, output.detach(), lambda gradient: gradient)
