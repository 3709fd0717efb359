"""Gradient rules that leave the forward values alone (LibraGrad; Mehri et al., CVPR 2025).

`sg(t)` is `t` held constant, and `g(t)` the gradient at `t`. Each docstring gives the forward
value, with what is held in it. A `share` above zero mixes that much of the true gradient back in.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.tracing.functions import Rule, both_in_graph, for_all, in_place
from bicam.tracing.graphs import Scale, scale_of
from bicam.tracing.rules.overrides import damped, linearised

Held = dict[Scale | None, float]
"""The kinds of scale that are held, each with the share of its gradient that it still gets."""


class Rules(NamedTuple):
    """What is held constant in the backward pass."""

    norms: bool = False
    """The spread that each LayerNorm, RMSNorm or GroupNorm divides by."""
    gates: bool = False
    """Each activation's gate. A product of two branches also gives half the gradient to each."""
    lengths: bool = True
    """A vector's length that something is scaled by: in the head and, with `norms`, anywhere."""
    through_spread: float = 0.0
    """With `norms`, the share of its true gradient that a spread still gets."""
    through_gates: float = 0.0
    """With `gates`, the share of its true gradient that a gate still gets."""
    through_weights: float = 1.0
    """Where attention's weights are not held, the share of their true gradient that they get."""
    through_values: float = 1.0
    """Where the gradient goes back through attention's values, the share of it that does."""


HELD_LENGTHS = Rules()
"""The true gradient, but for a vector's length in the head."""
HELD_NORMS = Rules(norms=True)
BALANCED = Rules(norms=True, gates=True)


@cache
def rule_table(rules: Rules, in_head: bool) -> dict[Any, Rule]:
    """The rule for each torch function, before or after the last attention."""
    table: dict[Any, Rule] = {}
    held: Held = {}
    share = rules.through_spread
    if rules.norms:
        held[Scale.SPREAD] = share
        table |= for_all(partial(_layer_norm, share), "layer_norm")
        table |= for_all(partial(_rms_norm, share), "rms_norm")
        table[F.group_norm] = partial(_group_norm, share)
    if rules.lengths and (in_head or rules.norms):
        held[Scale.LENGTH] = 0.0
        table |= {F.normalize: _normalize} | for_all(_cosine, "cosine_similarity")
    if rules.gates:
        held[Scale.GATE] = rules.through_gates
        table |= for_all(partial(_gated, rules.through_gates), "gelu", "silu", "hardswish", "mish")
    if held:
        table |= for_all(partial(_product, held, in_head), "mul", "multiply", "__mul__")
        table |= for_all(partial(_quotient, held), "div", "divide", "true_divide", "__truediv__")
    return table


def _through_spread(
    gradient: Tensor, unit: Tensor | None, axes: tuple[int, ...], share: float
) -> Tensor:
    """A spread's gradient takes away the part along `unit`, the normalised input.

    A spread that is wholly held keeps no `unit`, which saves a copy of the tokens.
    """
    if unit is None:
        return gradient
    return gradient - unit * (share * (gradient * unit).mean(axes, keepdim=True))


def _layer_norm(
    share: float,
    _: Any,
    x: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """`y = u * weight + bias`, with `u = (x - mean(x)) / sg(std(x))`.

    With `h = weight * g(y)`, `g(x) = (h - mean(h) - share * u * mean(h * u)) / std(x)`.
    """
    value, mean, inverse = torch.native_layer_norm(x.detach(), normalized_shape, weight, bias, eps)
    axes = tuple(range(-len(normalized_shape), 0))
    unit = (x.detach() - mean) * inverse if share else None

    def pull(gradient: Tensor) -> Tensor:
        gradient = gradient if weight is None else gradient * weight
        gradient = _through_spread(gradient, unit, axes, share)
        return (gradient - gradient.mean(axes, keepdim=True)) * inverse

    return linearised(x, value, pull)


def _rms_norm(
    share: float,
    function: Any,
    x: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    eps: Any = None,
) -> Tensor:
    """`y = u * weight`, with `u = x / sg(rms(x))`.

    With `h = weight * g(y)`, `g(x) = (h - share * u * mean(h * u)) / rms(x)`.
    """
    axes = tuple(range(-len(normalized_shape), 0))
    square = x.detach().float().square().mean(axes, keepdim=True)
    inverse = (square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    unit = x.detach() * inverse if share else None

    def pull(gradient: Tensor) -> Tensor:
        gradient = gradient if weight is None else gradient * weight
        gradient = _through_spread(gradient, unit, axes, share)
        return gradient * inverse

    return linearised(x, function(x.detach(), normalized_shape, weight, eps), pull)


def _group_norm(
    share: float,
    function: Any,
    x: Tensor,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    """LayerNorm's rule, within each group of channels."""
    by_group = x.detach().float().reshape(len(x), groups, -1)
    variance, mean = torch.var_mean(by_group, 2, correction=0, keepdim=True)
    inverse = (variance + eps).rsqrt()
    unit = (by_group - mean) * inverse if share else None

    def pull(gradient: Tensor) -> Tensor:
        scaled = gradient if weight is None else gradient * weight.view(-1, *[1] * (x.ndim - 2))
        grouped = scaled.reshape(len(variance), groups, -1)
        grouped = _through_spread(grouped, unit, (2,), share)
        return ((grouped - grouped.mean(2, keepdim=True)) * inverse).view(gradient.shape)

    return linearised(x, function(x.detach(), groups, weight, bias, eps), pull)


def _normalize(
    _: Any, x: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    """`x / sg(|x|)`"""
    return x / x.detach().norm(p, dim, keepdim=True).clamp(min=eps)


def _cosine(_: Any, a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`a . b / sg(|a| |b|)`. The true gradient would remove the direction that they share."""
    a, b = (_normalize(None, x, 2, dim, eps) for x in torch.broadcast_tensors(a, b))
    return (a * b).sum(dim)


def _gated(share: float, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`x * sg(gate(x))`, with `share` of the true slope mixed in. A gate is one half at zero."""
    if kwargs.pop("inplace", False):
        return in_place(partial(_gated, share), function, x, *args, **kwargs)
    own = x.detach().requires_grad_(share > 0)
    with torch.enable_grad():
        value = function(own, *args, **kwargs)
    slope = (value.detach() / x.detach()).nan_to_num_(0.5)
    if share:
        (true,) = torch.autograd.grad(value, own, torch.ones_like(value))
        slope.lerp_(true, share)
    return linearised(x, value.detach(), lambda gradient: gradient * slope)


def _product(held: Held, in_head: bool, function: Any, a: Tensor, b: Any) -> Tensor:
    """`a * sg(b)` where `b` is a held scale, and else, with `gates`, `(sg(a) b + a sg(b)) / 2`.

    Gates and halves are for tokens. A head, which has one row per image, may well multiply two
    predictions. Its weighted sum of tokens has the plain gradient, as a matrix product has.
    """
    if not both_in_graph(a, b):
        return function(a, b)
    if max(a.ndim, b.ndim) <= 2:
        held = {scale: share for scale, share in held.items() if scale is not Scale.GATE}
    if (of_b := scale_of(b)) in held:
        return function(a, damped(b, held[of_b]))
    if (of_a := scale_of(a)) in held:
        return damped(a, held[of_a]) * b
    if Scale.GATE not in held or (in_head and Scale.SHARE in (of_a, of_b)):
        return function(a, b)
    return damped(a * b, 0.5)


def _quotient(held: Held, function: Any, a: Tensor, b: Any, **kwargs: Any) -> Tensor:
    """`a / sg(b)` where `b` is a held length or spread: a norm that is written by hand."""
    if both_in_graph(a, b) and (of_b := scale_of(b)) in held and of_b is not Scale.GATE:
        b = damped(b, held[of_b])
    return function(a, b, **kwargs)
