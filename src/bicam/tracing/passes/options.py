"""What a method asks of a pass."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from bicam.tracing.calls.attention import Keep
from bicam.tracing.rules.holding import HELD_LENGTHS, Rules
from bicam.tracing.structure import Site


class Flow(Enum):
    """How much gradient goes back through an attention."""

    NO_GRAPH = auto()
    CUT = auto()
    """None: each head's output is a leaf."""
    VALUES = auto()
    """Through `V`, with the weights held constant."""
    FULL = auto()


class PassOptions(NamedTuple):
    """What to `keep` of each attention call, and how gradients `flow` and by which `rules`.

    It applies to these `sites`, or to all. `keeps_blocks` adds each block's input and result.
    """

    keep: Keep = lambda attention: None
    flow: Flow = Flow.NO_GRAPH
    sites: Collection[Site] | None = None
    rules: Rules = HELD_LENGTHS
    keeps_blocks: bool = False

    @property
    def through_weights(self) -> float:
        return self.rules.through_weights if self.flow is Flow.FULL else 0.0
