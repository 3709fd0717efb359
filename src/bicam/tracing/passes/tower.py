"""A pass through a vision tower and the language model above it."""

from dataclasses import replace
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.tracing.calls.attention import Attention
from bicam.tracing.functions import every_spelling
from bicam.tracing.passes.general import Layer, Pass
from bicam.tracing.rules.overrides import linearised
from bicam.tracing.structure import Site

_PRODUCTS = set(every_spelling("mul", "multiply", "__mul__"))
_LARGE = 2**26  # bytes
_ROWS = 256
"""Of one head's `A` at a time, which then stays in the processor's cache."""


@final
class TowerPass(Pass):
    """Attention is cut at `V` in the chosen sites, and so each layer's `output` is that leaf.

    With the weights held, `g(V) = A^T g(O)`. No `A` is kept: the backward pass works it out again.
    The language model's attention has no sites, and hands the gradient on through `V`.
    """

    language_calls = 0

    def attend_at(self, site: Site, attention: Attention) -> Tensor:
        leaf = attention.value.detach().requires_grad_()
        self.layers.append(Layer(site, None, leaf))
        if _is_quicker_by_rows(attention):
            with torch.no_grad():
                output = attention.output()
            held = attention.regrouped(Tensor.detach)
            return linearised(leaf, output, partial(_value_gradient, held))
        return replace(attention, value=leaf).output(through_weights=0.0)

    def next_site(self) -> Site | None:
        if self.calls_seen < len(self.structure.calls):
            return super().next_site()
        self.language_calls += 1
        return None

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function in _PRODUCTS and [getattr(arg, "ndim", 0) for arg in args] == [2, 2]:
            # The rules take a matrix for a head's, with a row per image. Here its rows are tokens.
            return super().operate(function, args[0][None], args[1][None], **kwargs)[0]
        result = super().operate(function, *args, **kwargs)
        if function is F.gelu and result.requires_grad and result.nbytes > _LARGE:
            return _with_half_slopes(args[0], result)
        return result


def _is_quicker_by_rows(attention: Attention) -> bool:
    """The fused kernel's backward pass also works out `g(Q)` and `g(K)`, which are not needed."""
    is_plain = attention.value.is_cpu and attention.value.dtype == torch.float32
    return is_plain and attention.query is not None and attention.queries >= _ROWS


def _value_gradient(attention: Attention, gradient: Tensor) -> Tensor:
    """`g(V) = A^T g(O)`"""
    pulled = attention.value.new_zeros(attention.value.shape)
    for at in product(*map(range, gradient.shape[:2])):
        head = attention.regrouped(itemgetter(at))
        for start in range(0, attention.queries, _ROWS):
            rows = slice(start, start + _ROWS)
            pulled[at].addmm_(head.weights(rows).T, gradient[at][rows].float())
    return pulled


def _with_half_slopes(x: Tensor, result: Tensor) -> Tensor:
    """The same activation, whose graph keeps 16 bits a number. These are most of its memory."""
    if result.itemsize == 2:
        return result
    (slopes,) = torch.autograd.grad(result, x, result.new_ones(()).expand_as(result))
    halved = slopes.half()
    return linearised(x, result.detach(), lambda gradient: halved.to(gradient.dtype).mul_(gradient))
