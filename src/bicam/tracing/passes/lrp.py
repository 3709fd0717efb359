"""Chefer et al.'s relevance propagation (CVPR 2021), on the graph of the user's own model.

Each operation gets a second backward rule. A switch picks the gradient or the relevance, so one
forward pass serves both, and autograd moves the relevance through reshapes and forks.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bicam.models.freezing import overriding
from bicam.models.registry import merged_linear
from bicam.tracing.calls.attention import Attention
from bicam.tracing.functions import Rule, every_spelling, for_all, has_graph, in_place
from bicam.tracing.passes.general import Pass
from bicam.tracing.passes.options import Flow, PassOptions
from bicam.tracing.passes.result import gradients
from bicam.tracing.rules import lrp
from bicam.tracing.structure import Site, Structure

_UNCHANGED = ("layer_norm", "rms_norm", "gelu", "silu", "relu", "sigmoid", "tanh", "softmax", "erf")
_SCALINGS = ("neg", "div", "__truediv__", "__rmul__", "__radd__", "pow")
"""For both, `R(x) = R`."""
_GATE = "_bicam_gate"
"""Marks the gate of a hand-written GELU, which takes no share of the product."""
_GELU_GATES = set(every_spelling("tanh", "erf"))


class _Switch:
    """What the next backward pass carries: the gradient, or else relevance."""

    to_relevance = False


class _TwoWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, switch: _Switch, share: lrp.Share, value: Tensor, *operands: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.switch, ctx.share, ctx.nothing = switch, share, [None] * len(operands)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if incoming[0] is not None and ctx.switch.to_relevance:
            return None, None, None, *ctx.share(incoming[0])
        return None, None, incoming[0], *ctx.nothing


@final
class _Sharing:
    """LRP's rules as a table for a pass. It holds no pass, so each is freed at once."""

    def __init__(self, structure: Structure) -> None:
        self.structure, self.switch = structure, _Switch()

    def table(self) -> dict[Any, Rule]:
        block = self.structure.sites[0].block
        add = partial(lrp.add, block is not None and block.tokens.outer > 1)
        return {
            F.linear: partial(self._rule, lrp.linear, 1),
            **for_all(partial(self._rule, None, 1), *_UNCHANGED, *_SCALINGS),
            **for_all(partial(self._rule, lrp.matmul, 2), "matmul", "__matmul__", "bmm"),
            torch.einsum: self._einsum,
            **for_all(partial(self._rule, add, 2), "add", "__add__"),
            **for_all(partial(self._rule, lrp.difference, 2), "sub", "__sub__"),
            **for_all(partial(self._rule, lrp.halves, 2), "mul", "__mul__"),
        }

    def _rule(
        self, rule: Rule | None, operands: int, function: Any, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        """By `rule` if so many operands are in the graph. Otherwise the one that is gets it all."""
        if kwargs.pop("inplace", False):
            return in_place(partial(self._rule, rule, operands), function, *args, **kwargs)
        if (alpha := kwargs.pop("alpha", 1)) != 1:
            a, b = args
            args = a, self._unchanged(b * alpha, b) if has_graph(b) else b * alpha
        value = function(*args, **kwargs)
        live = [arg for arg in args[:operands] if has_graph(arg)]
        if rule is lrp.halves:
            live = [arg for arg in live if not hasattr(arg, _GATE)] or live[:1]
        if rule is None or len(live) < operands:
            result = self._unchanged(value, *live)
            if function in _GELU_GATES or any(hasattr(arg, _GATE) for arg in live):
                setattr(result, _GATE, True)
            return result
        share = rule(*map(self._kept, (value, *args)), **kwargs)
        return _TwoWays.apply(self.switch, share, value, *live)

    def _einsum(self, function: Any, equation: str, *operands: Any) -> Tensor:
        value = function(equation, *operands)
        if len(operands) != 2 or not all(x.requires_grad for x in operands):
            return value
        share = lrp.einsum(equation, *map(self._kept, operands))
        return _TwoWays.apply(self.switch, share, value, *operands)

    def _unchanged(self, value: Tensor, *live: Tensor) -> Tensor:
        return _TwoWays.apply(self.switch, lambda relevance: [relevance], value, *live)

    def _kept(self, x: Any) -> Any:
        """`x` as it is at present, whatever the model later writes into it."""
        if not has_graph(x):
            return x
        return x.detach().clone() if self.structure.in_place else x.detach()


@final
class LrpPass(Pass):
    """Each layer's `output` is its attention weights `A`."""

    def __init__(self, structure: Structure, modules: list[nn.Module]) -> None:
        sharing = _Sharing(structure)
        self._modules, self._switch, self._sharing = modules, sharing.switch, sharing.table()
        super().__init__(structure, PassOptions(flow=Flow.FULL, keeps_blocks=True))

    def rules_for(self, in_head: bool) -> dict[Any, Rule]:
        return super().rules_for(in_head) | self._sharing

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """The linear rule depends on how a weight is split, so LoRA layers act as one."""
        with ExitStack() as undo:
            for module in self._modules:
                if merged := merged_linear(module):
                    undo.enter_context(overriding(module, "forward", merged))
            return super().run(forward)

    def attend_at(self, site: Site, attention: Attention) -> Tensor:
        if (scores := attention.given_scores) is None:
            assert attention.key is not None
            scores = self.operate(torch.matmul, attention.query, attention.key.mT)
            scores = self.operate(torch.mul, scores, attention.scale)
            scores = attention.biased(scores)
        weights = self.operate(torch.softmax, scores, -1).to(attention.value.dtype)
        self.keep_layer(site, attention).output = weights
        return self.operate(torch.matmul, weights, attention.value)

    def relevances(self, score: Tensor) -> tuple[Tensor, ...]:
        """`R(A)` of each layer."""
        self._switch.to_relevance = True
        try:
            return gradients(score.sum(), [layer.output for layer in self.layers])
        finally:
            self._switch.to_relevance = False
