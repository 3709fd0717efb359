"""The general pass: the user's own forward, with a graph through as much as a method asks for."""

import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bicam.models.freezing import overriding
from bicam.tracing.attention import Attention, Keep
from bicam.tracing.backward import linearised
from bicam.tracing.recording import UNBLOCKING, recording, with_normal_tensors
from bicam.tracing.rules import PLAIN, Rule, Rules, rule_table
from bicam.tracing.structure import Changed, Site, Structure
from bicam.tracing.watcher import Watcher


class Flow(Enum):
    """How much gradient goes back through an attention."""

    NO_GRAPH = auto()
    CUT = auto()
    """None: each head's output is a leaf."""
    VALUES = auto()
    """Through `V`, with the weights held constant."""
    FULL = auto()


class Plan(NamedTuple):
    """What to trace: these `sites`, or all. `tokens` also keeps each block's input and result."""

    keep: Keep = lambda attention: None
    flow: Flow = Flow.NO_GRAPH
    sites: Collection[Site] | None = None
    rules: Rules = PLAIN
    tokens: bool = False

    @property
    def through_weights(self) -> float:
        return self.rules.through_weights if self.flow is Flow.FULL else 0.0


@dataclass
class Layer:
    """What a pass kept of one site. `output` is `O`, the heads' output before the projection."""

    site: Site
    kept: Any
    output: Any = None
    input: Any = None
    result: Any = None


def in_graph(args: tuple[Any, ...]) -> bool:
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args[:2])


def as_leaf(output: Tensor) -> tuple[Tensor, Tensor]:
    """A leaf, and the same values for the model, which may change them in place."""
    leaf = output.detach().requires_grad_()
    return leaf, linearised(leaf, output.detach(), lambda gradient: gradient)


def passing_over(attention: Attention, through_weights: float = 0.0) -> Tensor:
    """An attention whose keys have no places hands the gradient on, through `V` if it can."""
    can_hold = attention.value.requires_grad and not attention.is_learned_pool
    return attention.output(through_weights if can_hold else 1.0)


def first_tensor(values: Any) -> Tensor | None:
    values = values if isinstance(values, tuple | list) else [values]
    return next((value for value in values if isinstance(value, Tensor)), None)


@cache
def _table(rules: Rules, in_head: bool) -> dict[Any, Rule]:
    return UNBLOCKING | rule_table(rules, in_head)


class Pass(Watcher):
    """Right for any head. The weights are frozen, so the graph starts where the plan says."""

    def __init__(self, structure: Structure, plan: Plan) -> None:
        super().__init__()
        self.structure, self.plan = structure, plan
        self.sites = structure.sites if plan.sites is None else plan.sites
        self.records = plan.flow is not Flow.NO_GRAPH
        self.layers: list[Layer] = []
        self.calls = 0
        self.rules = self.rules_for(in_head=False)

    def rules_for(self, in_head: bool) -> dict[Any, Rule]:
        return _table(self.plan.rules, in_head) if self.records else {}

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        with ExitStack() as undo:
            if self.plan.tokens:
                for module in {site.block.module for site in self.sites if site.block}:
                    entered = partial(self._enter, threading.get_ident(), module.forward)
                    undo.enter_context(overriding(module, "forward", entered))
            if self.records:
                undo.enter_context(recording() if self.structure.in_place else torch.enable_grad())
            with self:
                output = forward()
        if self.calls != len(self.structure.calls):
            raise Changed
        return output

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if (rule := self.rules.get(function)) and in_graph(args):
            return with_normal_tensors(partial(rule, function), *args, **kwargs)
        return with_normal_tensors(function, *args, **kwargs)

    def attend(self, attention: Attention) -> Tensor:
        if (site := self.next_site()) is None:
            return passing_over(attention, self.plan.through_weights)
        if site.shape != (attention.queries, attention.value.shape[-2]):
            raise Changed
        if site not in self.sites:
            with torch.set_grad_enabled(self.plan.flow is not Flow.CUT and torch.is_grad_enabled()):
                return attention.output(self.plan.through_weights, self.plan.rules.through_values)
        output = self.trace(site, site.standard(attention))
        if site.is_grouped(attention.value):
            return output
        with self:
            return site.ungrouped(output, attention.value.shape[:-2])

    def trace(self, site: Site, attention: Attention) -> Tensor:
        """The output of one of the plan's sites."""
        layer, flow = self.note(site, attention), self.plan.flow
        with torch.set_grad_enabled(flow in (Flow.VALUES, Flow.FULL)):
            output = attention.output(self.plan.through_weights, self.plan.rules.through_values)
        if output.requires_grad:
            layer.output = output
        elif self.records:
            layer.output, output = as_leaf(output)
        return output

    def note(self, site: Site, attention: Attention) -> Layer:
        with torch.no_grad(), torch.autocast(attention.value.device.type, enabled=False):
            self.layers.append(Layer(site, self.plan.keep(attention)))
        return self.layers[-1]

    def run_block(self, forward: Callable[[Tensor], Any], tokens: Tensor) -> Any:
        """Run the block of one of the plan's sites, and keep its input and result."""
        if self.plan.flow in (Flow.VALUES, Flow.FULL) and not tokens.requires_grad:
            tokens = tokens.clone().requires_grad_()
        output = forward(tokens.clone())  # The block may change its input in place.
        self.layers[-1].input, self.layers[-1].result = tokens, first_tensor(output)
        return output

    def next_site(self) -> Site | None:
        """Count one more attention call, and give its site."""
        site = self.upcoming_site()
        self.calls += 1
        if site is self.structure.sites[-1]:
            self.rules = self.rules_for(in_head=True)
        return site

    def upcoming_site(self) -> Site | None:
        if self.calls >= len(self.structure.calls):
            raise Changed
        return self.structure.calls[self.calls]

    def _enter(self, thread: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or self.upcoming_site() not in self.sites:
            return forward(*args, **kwargs)
        given = first_tensor([*args, *kwargs.values()])
        assert given is not None

        def on(tokens: Tensor) -> Any:
            named = {name: tokens if arg is given else arg for name, arg in kwargs.items()}
            return forward(*(tokens if arg is given else arg for arg in args), **named)

        return self.run_block(on, given)
