"""A pass under ResLRP's rules."""

from dataclasses import replace
from typing import Any, final

from torch import Tensor

from bicam.tracing.calls.attention import Attention
from bicam.tracing.functions import Rule, both_in_graph
from bicam.tracing.passes.general import Pass
from bicam.tracing.passes.options import Flow, PassOptions
from bicam.tracing.rules.holding import BALANCED
from bicam.tracing.rules.overrides import damped
from bicam.tracing.rules.reslrp import RESLRP_RULES
from bicam.tracing.structure import Structure


@final
class ResLrpPass(Pass):
    def __init__(self, structure: Structure) -> None:
        super().__init__(structure, PassOptions(flow=Flow.FULL, rules=BALANCED))

    def rules_for(self, in_head: bool) -> dict[Any, Rule]:
        return super().rules_for(in_head) | RESLRP_RULES

    def attend(self, attention: Attention) -> Tensor:
        """Both products halve: `g(V) = A^T g(O) / 2`, and `Q` and `K` get a quarter of theirs."""
        query, key = attention.query, attention.key
        if query is not None and key is not None and both_in_graph(query, key):
            attention = replace(attention, query=damped(query, 0.5), key=damped(key, 0.5))
        return damped(super().attend(attention), 0.5)
