"""The general pass: the user's own forward, with a graph through as much as a method asks for."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.models.freezing import overriding
from bicam.tracing.calls.attention import Attention, through_values
from bicam.tracing.calls.mode import AttentionMode
from bicam.tracing.functions import Rule, first_tensor, in_graph
from bicam.tracing.passes.options import Flow, PassOptions
from bicam.tracing.rules.holding import Rules, rule_table
from bicam.tracing.rules.overrides import as_leaf
from bicam.tracing.rules.sparse import sparse_linear
from bicam.tracing.rules.unblocking import UNBLOCKING, recording, with_normal_tensors
from bicam.tracing.structure import Changed, Site, Structure


@dataclass
class Layer:
    """What a pass kept of one site."""

    site: Site
    kept: Any
    """What the options' `keep` returned."""
    output: Any = None
    """Where gradients are read: `O`, before the projection, unless the kind of pass says else."""
    input: Any = None
    result: Any = None
    """With `keeps_blocks`, the tokens that go into the site's block and that come out."""


@cache
def _table(rules: Rules, in_head: bool, is_cut: bool) -> dict[Any, Rule]:
    sparse: dict[Any, Rule] = {F.linear: sparse_linear} if is_cut and not in_head else {}
    return UNBLOCKING | sparse | rule_table(rules, in_head)


class Pass(AttentionMode):
    """Right for any head. The weights are frozen, so the graph starts where the options say.

    A subclass overrides `attend_at` to change the attention at a site, `rules_for` to change other
    operations' backward passes, or `run_block` to change a whole block.
    """

    def __init__(self, structure: Structure, options: PassOptions) -> None:
        super().__init__()
        self.structure, self.options = structure, options
        self.sites = structure.sites if options.sites is None else options.sites
        self.records = options.flow is not Flow.NO_GRAPH
        self.layers: list[Layer] = []
        self.calls_seen = 0
        self.rule_table = self.rules_for(in_head=False)

    def rules_for(self, in_head: bool) -> dict[Any, Rule]:
        """The rule for each torch function, before the last site or after it."""
        is_cut = self.options.flow is Flow.CUT
        return _table(self.options.rules, in_head, is_cut) if self.records else {}

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Call `forward` under this mode, and fill `layers`."""
        with ExitStack() as undo:
            if self.options.keeps_blocks:
                for module in {site.block.module for site in self.sites if site.block}:
                    entered = partial(self._enter, threading.get_ident(), module.forward)
                    undo.enter_context(overriding(module, "forward", entered))
            if self.records:
                undo.enter_context(recording() if self.structure.in_place else torch.enable_grad())
            with self:
                output = forward()
        if self.calls_seen != len(self.structure.calls):
            raise Changed
        return output

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if (rule := self.rule_table.get(function)) and in_graph(args):
            return with_normal_tensors(partial(rule, function), *args, **kwargs)
        return with_normal_tensors(function, *args, **kwargs)

    def attend(self, attention: Attention) -> Tensor:
        """Match the call to its site, and hand a chosen one to `attend_at` in standard form."""
        if (site := self.next_site()) is None:
            return through_values(attention, self.options.through_weights)
        if site.shape != (attention.queries, attention.value.shape[-2]):
            raise Changed
        if site not in self.sites:
            with torch.set_grad_enabled(
                self.options.flow is not Flow.CUT and torch.is_grad_enabled()
            ):
                return attention.output(
                    self.options.through_weights, self.options.rules.through_values
                )
        output = self.attend_at(site, site.standard(attention))
        if site.is_grouped(attention.value):
            return output
        with self:
            return site.ungrouped(output, attention.value.shape[:-2])

    def attend_at(self, site: Site, attention: Attention) -> Tensor:
        """The output of one of the chosen sites."""
        layer, flow = self.keep_layer(site, attention), self.options.flow
        with torch.set_grad_enabled(flow in (Flow.VALUES, Flow.FULL)):
            output = attention.output(
                self.options.through_weights, self.options.rules.through_values
            )
        if output.requires_grad:
            layer.output = output
        elif self.records:
            layer.output, output = as_leaf(output)
        return output

    def keep_layer(self, site: Site, attention: Attention) -> Layer:
        with torch.no_grad(), torch.autocast(attention.value.device.type, enabled=False):
            self.layers.append(Layer(site, self.options.keep(attention)))
        return self.layers[-1]

    def run_block(self, forward: Callable[[Tensor], Any], tokens: Tensor) -> Any:
        """Run the block of one of the chosen sites, and keep its input and result."""
        if self.options.flow in (Flow.VALUES, Flow.FULL) and not tokens.requires_grad:
            tokens = tokens.clone().requires_grad_()
        output = forward(tokens.clone())  # The block may change its input in place.
        self.layers[-1].input, self.layers[-1].result = tokens, first_tensor(output)
        return output

    def next_site(self) -> Site | None:
        """Count one more attention call, and give its site."""
        site = self.upcoming_site()
        self.calls_seen += 1
        if site is self.structure.sites[-1]:
            self.rule_table = self.rules_for(in_head=True)
        return site

    def upcoming_site(self) -> Site | None:
        if self.calls_seen >= len(self.structure.calls):
            raise Changed
        return self.structure.calls[self.calls_seen]

    def _enter(self, thread: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or self.upcoming_site() not in self.sites:
            return forward(*args, **kwargs)
        given = first_tensor([*args, *kwargs.values()])
        assert given is not None

        def on(tokens: Tensor) -> Any:
            named = {name: tokens if arg is given else arg for name, arg in kwargs.items()}
            return forward(*(tokens if arg is given else arg for arg in args), **named)

        return self.run_block(on, given)
