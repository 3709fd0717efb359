"""The general pass: the user's own forward, with a graph through as much as a method asks for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.tracing.attention import Attention, Keep
from bicam.tracing.places import Place
from bicam.tracing.rules import Rules
from bicam.tracing.watcher import Call, Compute, Watcher, tokens_of


class Flow(Enum):
    """How much gradient goes back through an attention branch."""

    NO_GRAPH = auto()
    CUT = auto()
    """None: each head's output is a leaf."""
    VALUES = auto()
    """Through `V`, with the weights held constant."""
    FULL = auto()


class Plan(NamedTuple):
    """What to trace: the layers from `first` on. `tokens` also keeps their inputs and results."""

    keep: Keep = lambda attention: None
    flow: Flow = Flow.NO_GRAPH
    first: int = 0
    rules: Rules = Rules()
    tokens: bool = False


@dataclass
class Layer:
    """What a pass kept of one block. `output` is `O`, the heads' output before the projection."""

    place: Place
    kept: Any
    projection: Callable[[], Callable[[Tensor], Tensor]]
    """Finds the output projection of the block's attention."""
    output: Any = None
    input: Any = None
    result: Any = None


@contextmanager
def recording() -> Iterator[None]:
    """Build a graph, even under the model's own `no_grad`, `inference_mode` or `checkpoint`."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def recorded(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a torch function in the graph, although a linear probe may detach its features."""
    if function is Tensor.detach or function is torch.detach:
        return args[0]
    with nullcontext() if function is torch._C._set_grad_enabled else recording():
        return function(*args, **kwargs)


def in_graph(args: tuple[Any, ...]) -> bool:
    return any(getattr(arg, "requires_grad", False) for arg in args[:2])


class Pass(Watcher):
    """Right for any head. The weights are frozen, so the graph starts where the plan says."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.layers: list[Layer] = []
        self._block_rules = {**plan.rules.anywhere, **plan.rules.in_blocks}
        self.watched = {F.linear, F.layer_norm, *self._block_rules}

    def run_block(self, call: Call) -> Any:
        plan, tokens = self.plan, call.args[0]
        if call.number < plan.first:
            return self.run_once(call, tokens)
        with recording():
            if plan.flow in (Flow.NO_GRAPH, Flow.CUT):
                torch.set_grad_enabled(False)  # A cut's graph starts in `attend`.
            elif not tokens.requires_grad:
                tokens = tokens.clone().requires_grad_()
            output = self.run_once(call, tokens.clone() if tokens.is_inference() else tokens)
        if plan.tokens:
            self.layers[-1].input, self.layers[-1].result = tokens, tokens_of(output)
        return output

    def attend(self, attention: Attention, compute: Compute) -> Tensor:
        assert self.call is not None
        if self.call.number < self.plan.first:
            return compute(False)
        layer = self.note(attention)
        output = compute(self.plan.flow is Flow.VALUES)
        if self.plan.flow is Flow.CUT:
            output = self.leaf(output)
        if self.plan.flow is not Flow.NO_GRAPH:
            layer.output = output
        return output

    def note(self, attention: Attention) -> Layer:
        assert self.call is not None
        projection = partial(self.call.adapter.projection, self.call.block)
        with torch.no_grad(), torch.autocast(attention.value.device.type, enabled=False):
            self.layers.append(Layer(attention.place, self.plan.keep(attention), projection))
        return self.layers[-1]

    @staticmethod
    def leaf(output: Tensor) -> Tensor:
        torch.set_grad_enabled(True)
        return output.detach().requires_grad_()

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self.call:
            rule = self._block_rules.get(function)
            if rule and torch.is_grad_enabled() and in_graph(args):
                return rule(function, *args, **kwargs)
            return function(*args, **kwargs)
        if not self.has_begun or self.plan.flow is Flow.NO_GRAPH:
            return function(*args, **kwargs)
        if (rule := self.plan.rules.anywhere.get(function)) and in_graph(args):
            return recorded(rule, function, *args, **kwargs)
        return recorded(function, *args, **kwargs)
