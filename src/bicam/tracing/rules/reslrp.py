"""ResLRP's backward pass (arXiv 2609.17152), as a changed gradient: relevance is `x * g(x)`.

It is AttnLRP, which adds halves at attention's two products to the balanced rules and keeps
softmax's gradient, with one more rule for residual sums.
"""

from typing import Any

import torch
from torch import Tensor

from bicam.tracing import graphs
from bicam.tracing.functions import both_in_graph, for_all
from bicam.tracing.rules.overrides import damped

AGREEING = 2.0
"""The weight of a branch that has the sign of the sum. The other's is 1."""


def _matmul(function: Any, a: Tensor, b: Tensor) -> Tensor:
    """`(sg(a) @ b + a @ sg(b)) / 2`"""
    return damped(function(a, b), 0.5 if both_in_graph(a, b) else 1.0)


def _einsum(function: Any, equation: str, *operands: Any) -> Tensor:
    """A matrix product's rule."""
    are_two = len(operands) == 2 and both_in_graph(*operands)
    return damped(function(equation, *operands), 0.5 if are_two else 1.0)


def _sum(function: Any, a: Tensor, b: Any, alpha: float = 1) -> Tensor:
    """For `c = a + b`, `a` gets the share `wa a / (wa a + wb b)` of the relevance."""
    b = b if alpha == 1 else b * alpha
    if not (both_in_graph(a, b) and a.shape == b.shape and graphs.is_residual(a, b)):
        return function(a, b)
    first, second = a.detach().float(), b.detach().float()
    total = first + second
    wa, wb = (torch.where(x * total > 0, AGREEING, 1.0) for x in (first, second))
    unit = (total / (wa * first + wb * second)).nan_to_num_(0.0)
    return function(damped(a, wa * unit), damped(b, wb * unit))


RESLRP_RULES = {
    **for_all(_matmul, "matmul", "__matmul__", "bmm"),
    torch.einsum: _einsum,
    **for_all(_sum, "add", "__add__"),
}
