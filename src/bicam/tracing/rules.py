"""Gradient rules that leave the forward values alone (LibraGrad; Mehri et al., CVPR 2025)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Rule = Callable[..., Any]
"""Called as `rule(function, *args, **kwargs)` in place of a torch function in the graph."""


class Rules(NamedTuple):
    anywhere: Mapping[Any, Rule] = {}
    in_blocks: Mapping[Any, Rule] = {}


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


def _layer_norm(
    _: Any, x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    value, _, inverse_std = torch.native_layer_norm(x.detach(), shape, weight, bias, eps)
    axes = tuple(range(-len(shape), 0))

    def pull(gradient: Tensor) -> Tensor:
        gradient = gradient if weight is None else gradient * weight
        return (gradient - gradient.mean(axes, keepdim=True)) * inverse_std

    return linearised(x, value, pull)


def _rms_norm(function: Any, x: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    square = x.detach().float().square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scale = (square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    value = function(x.detach(), shape, weight, eps)
    return linearised(x, value, lambda g: (g if weight is None else g * weight) * scale)


def _gated(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`x * sg(gate(x))`. GELU's and SiLU's gates are one half at zero."""
    kwargs.pop("inplace", None)
    value = function(x.detach(), *args, **kwargs)
    gate = (value / x.detach()).nan_to_num_(0.5)
    return linearised(x, value, lambda gradient: gradient * gate)


def _constant(function: Any, x: Tensor) -> Tensor:
    return function(x.detach())


def _product(function: Any, a: Tensor, b: Any) -> Tensor:
    value = function(a, b)
    if a.requires_grad and getattr(b, "requires_grad", False):
        return linearised(value, value.detach(), lambda gradient: gradient / 2)
    return value


def named(rule: Rule, *names: str) -> dict[Any, Rule]:
    """One rule for every spelling of these operations: function, functional and method."""
    return {getattr(o, n): rule for o in (torch, F, Tensor) for n in names if hasattr(o, n)}


# A hand-written RMSNorm is a product with `rsqrt`, and QuickGELU and tanh-GELU are products
# with `sigmoid` and `tanh`. A head may use the last two as plain activations.
HELD_NORMS = Rules(
    {F.layer_norm: _layer_norm, **named(_rms_norm, "rms_norm"), **named(_constant, "rsqrt")}
)
BALANCED = Rules(
    {**HELD_NORMS.anywhere, **named(_gated, "gelu", "silu")},
    {**named(_constant, "sigmoid", "tanh", "erf"), **named(_product, "mul", "__mul__")},
)
