"""A linear layer's true gradient, without the work on rows that are all zero.

With attention cut, tokens do not mix. So a cell's derivative, of which `passes/many.py` takes one
per cell, is zero outside the windows that hold the cell. And in the probe's backward pass, only the
tokens that the head reads have a gradient.
"""

from typing import Any

import torch
from torch import Tensor

from bicam.tracing.functions import KernelMode, has_graph
from bicam.tracing.rules.overrides import linearised


def sparse_linear(function: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`y = x W^T + bias` by the model's own kernel, and `g(x) = g(y) W`."""
    if not _suits(x, weight, bias):
        return function(x, weight, bias)

    def pull(gradient: Tensor) -> Tensor:
        matrix = weight.to(gradient.dtype)
        return _Product.apply(gradient, matrix) if gradient.requires_grad else gradient @ matrix

    return linearised(x, function(x.detach(), weight, bias).detach(), pull)


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Plain frozen weights on tokens, and no GPU, which would wait for each count of the rows.

    A layer with no bias stays in the graph, since `graphs.scale_of` looks through it.
    """
    is_plain = _is_dense(weight) and weight.ndim == 2
    is_frozen = not has_graph(weight) and not has_graph(bias)
    return is_plain and is_frozen and bias is not None and x.is_cpu and x.ndim > 2


def _is_dense(x: Tensor) -> bool:
    """Real numbers in one block: not quantised, sparse, complex or empty."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return is_plain and x.is_floating_point() and x.numel() > 0


class _Product(torch.autograd.Function):
    """`tokens @ matrix`. Under `vmap`, only the rows that are not all zero are multiplied."""

    @staticmethod
    def forward(tokens: Tensor, matrix: Tensor) -> Tensor:
        return tokens @ matrix

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.matrix = inputs[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _Product.apply(gradients[0], ctx.matrix.T), None

    @staticmethod
    def vmap(info: Any, axes: tuple[int, None], *inputs: Tensor) -> tuple[Tensor, int]:
        tokens, matrix = inputs[0].movedim(axes[0], 0), inputs[1]
        return _product_of_filled(tokens.flatten(0, -2), matrix).unflatten(0, tokens.shape[:-1]), 0


class SkippingEmptyRows(KernelMode):
    """For a backward pass through a graph that was built without `sparse_linear`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default and all(map(_is_dense, args)):
            return _product_of_filled(*args)
        return func(*args, **(kwargs or {}))


def _product_of_filled(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, without multiplying the rows that are all zero."""
    filled = (rows.amax(1).bool() | rows.amin(1).bool()).nonzero()[:, 0]
    if len(filled) == len(rows):
        return rows @ matrix
    product = rows.new_zeros(len(rows), matrix.shape[1])
    return product.index_copy_(0, filled, rows.index_select(0, filled) @ matrix)
