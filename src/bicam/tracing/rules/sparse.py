"""A linear layer's true gradient, which is quicker to differentiate again.

With attention cut, tokens do not mix, so a cell's derivative is zero outside the windows that hold
the cell. `passes/many.py` takes one such derivative per cell, and this rule skips its empty rows.
"""

from typing import Any

import torch
from torch import Tensor

from bicam.tracing.functions import has_graph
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
    is_plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.ndim == 2
    is_frozen = not has_graph(weight) and not has_graph(bias)
    return is_plain and is_frozen and bias is not None and x.is_cpu and x.ndim > 2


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
        rows = tokens.flatten(0, -2)
        filled = (rows.amax(1).bool() | rows.amin(1).bool()).nonzero()[:, 0]
        if len(filled) == len(rows):
            product = rows @ matrix
        else:
            product = rows.new_zeros(len(rows), matrix.shape[1])
            product.index_copy_(0, filled, rows.index_select(0, filled) @ matrix)
        return product.unflatten(0, tokens.shape[:-1]), 0
