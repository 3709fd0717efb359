"""Chefer et al.'s relevance propagation (CVPR 2021), on the graph of the user's own model.

Each operation gets a second backward rule. A switch picks the gradient or the relevance, so one
forward pass serves both, and autograd moves the relevance through reshapes and forks.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bicam.models.freezing import overriding
from bicam.models.registry import merged_linear
from bicam.tracing.attention import Attention
from bicam.tracing.passes import Flow, Pass, Plan
from bicam.tracing.rules import Rule, for_all, in_place
from bicam.tracing.spellings import every_spelling
from bicam.tracing.structure import Site, Structure
from bicam.tracing.trace import gradients

Share = Callable[[Tensor], Sequence[Tensor]]


def _divide(a: Tensor, b: Tensor) -> Tensor:
    b = b.to(torch.promote_types(b.dtype, torch.float32))
    return torch.where(b == 0, 0, a / (b + 1e-9)).nan_to_num_(0, 0, 0)


class _TwoWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, switch: list[bool], share: Share, value: Tensor, *operands: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.switch, ctx.share, ctx.nothing = switch, share, [None] * len(operands)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if incoming[0] is not None and ctx.switch[0]:
            return None, None, None, *ctx.share(incoming[0])
        return None, None, incoming[0], *ctx.nothing


def _scaled(switch: list[bool], x: Any, factor: float) -> Any:
    if not getattr(x, "requires_grad", False):
        return x * factor
    return _TwoWays.apply(switch, lambda relevance: [relevance], x * factor, x)


def _linear(value: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Share:
    """In proportion to the positive products, by `max(xw, 0) = (|x||w| + xw) / 2`."""

    def share(relevance: Tensor) -> list[Tensor]:
        w, inputs = weight.to(value.dtype), x.to(value.dtype)
        size, magnitude = w.abs(), inputs.abs()
        twice = F.linear(magnitude, size, None if bias is None else -bias.to(w.dtype)).add_(value)
        ratio = _divide(relevance, twice).to(value.dtype)
        return [(ratio @ size).mul_(magnitude).addcmul_(ratio @ w, inputs)]

    return share


def _matmul(value: Tensor, a: Tensor, b: Tensor) -> Share:
    def share(relevance: Tensor) -> list[Tensor]:
        ratio = _divide(relevance, value).div_(2)
        return [(ratio @ b.mT.to(ratio.dtype)).mul_(a), (a.mT.to(ratio.dtype) @ ratio).mul_(b)]

    return share


def _einsum(equation: str, *operands: Tensor) -> Share:
    """The rule of a matrix product, whose transposes autograd finds."""

    def share(relevance: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in operands]
            value = torch.einsum(equation, *leaves)
        pulls = torch.autograd.grad(value, leaves, _divide(relevance, value.detach()) / 2)
        return [pull * x.detach() for pull, x in zip(pulls, leaves, strict=True)]

    return share


def _add(sequence_first: bool, value: Tensor, a: Tensor, b: Tensor) -> Share:
    """In proportion to the branches, which are then rescaled to keep each image's total."""
    images = 1 if sequence_first and value.ndim == 3 else 0

    def total(x: Tensor) -> Tensor:
        return x.sum([axis for axis in range(x.ndim) if axis != images], keepdim=True)

    def share(relevance: Tensor) -> list[Tensor]:
        ratio = _divide(relevance, value)
        branches = [a * ratio, b * ratio]
        totals = [total(branch) for branch in branches]
        unit = _divide(total(relevance), totals[0].abs() + totals[1].abs())
        return [x * _divide(t.abs() * unit, t) for x, t in zip(branches, totals, strict=True)]

    return share


def _halves(value: Tensor, a: Tensor, b: Tensor) -> Share:
    if a.shape != b.shape:  # A hand-written norm's scale takes nothing.
        return lambda relevance: [relevance * (x.shape == value.shape) for x in (a, b)]
    return lambda relevance: [relevance / 2, relevance / 2]


def _difference(value: Tensor, a: Tensor, b: Tensor) -> Share:
    """A hand-written norm's mean takes nothing. Any other difference is like its gradient."""
    if a.shape != b.shape:
        return _halves(value, a, b)
    return lambda relevance: [relevance, -relevance]


_UNCHANGED = ("layer_norm", "rms_norm", "gelu", "silu", "relu", "sigmoid", "tanh", "softmax", "erf")
_GATE = "_bicam_gate"
"""Marks the gate of a hand-written GELU, which takes no share of the product."""
_GELU_GATES = set(every_spelling("tanh", "erf"))
_SCALINGS = ("neg", "div", "__truediv__", "__rmul__", "__radd__", "pow")


@final
class Relevance(Pass):
    """Each layer's `output` is its attention weights `A`."""

    def __init__(self, structure: Structure, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._switch = switch = [False]

        def kept(x: Any) -> Any:
            """`x` as it is at present, whatever the model later writes into it."""
            if not getattr(x, "requires_grad", False):
                return x
            return x.detach().clone() if structure.in_place else x.detach()

        def rule(make: Callable[..., Share] | None, operands: int = 1) -> Rule:
            def apply(function: Any, *args: Any, **kwargs: Any) -> Tensor:
                if kwargs.pop("inplace", False):
                    return in_place(apply, function, *args, **kwargs)
                if (alpha := kwargs.pop("alpha", 1)) != 1:
                    args = args[0], _scaled(switch, args[1], alpha)
                value = function(*args, **kwargs)
                live = [arg for arg in args[:operands] if getattr(arg, "requires_grad", False)]
                if make is _halves:
                    live = [arg for arg in live if not hasattr(arg, _GATE)] or live[:1]
                if make is None or len(live) < operands:
                    result = _TwoWays.apply(switch, lambda relevance: [relevance], value, *live)
                    if function in _GELU_GATES or any(hasattr(arg, _GATE) for arg in live):
                        setattr(result, _GATE, True)
                    return result
                share = make(*map(kept, (value, *args)), **kwargs)
                return _TwoWays.apply(switch, share, value, *live)

            return apply

        def einsum(function: Any, equation: str, *operands: Any) -> Tensor:
            value = function(equation, *operands)
            if len(operands) != 2 or not all(x.requires_grad for x in operands):
                return value
            return _TwoWays.apply(switch, _einsum(equation, *map(kept, operands)), value, *operands)

        block = structure.sites[0].block
        sequence_first = block is not None and block.tokens.outer > 1
        self._sharing = {
            F.linear: rule(_linear),
            **for_all(rule(None), *_UNCHANGED, *_SCALINGS),
            **for_all(rule(_matmul, 2), "matmul", "__matmul__", "bmm"),
            torch.einsum: einsum,
            **for_all(rule(partial(_add, sequence_first), 2), "add", "__add__"),
            **for_all(rule(_difference, 2), "sub", "__sub__"),
            **for_all(rule(_halves, 2), "mul", "__mul__"),
        }
        super().__init__(structure, Plan(flow=Flow.FULL, tokens=True))

    def rules_for(self, in_head: bool) -> dict[Any, Rule]:
        return super().rules_for(in_head) | self._sharing

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """The linear rule depends on how a weight is split, so LoRA layers act as one."""
        with ExitStack() as undo:
            for module in self._modules:
                if merged := merged_linear(module):
                    undo.enter_context(overriding(module, "forward", merged))
            return super().run(forward)

    def trace(self, site: Site, attention: Attention) -> Tensor:
        if (scores := attention.given_scores) is None:
            assert attention.key is not None
            scores = self.operate(torch.matmul, attention.query, attention.key.mT)
            scores = self.operate(torch.mul, scores, attention.scale)
            scores = attention.biased(scores)
        weights = self.operate(torch.softmax, scores, -1).to(attention.value.dtype)
        self.note(site, attention).output = weights
        return self.operate(torch.matmul, weights, attention.value)

    def relevances(self, score: Tensor) -> tuple[Tensor, ...]:
        """`R(A)` of each layer."""
        self._switch[0] = True
        try:
            return gradients(score.sum(), [layer.output for layer in self.layers])
        finally:
            self._switch[0] = False
