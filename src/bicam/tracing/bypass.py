"""A pass that skips the blocks, to run a model's head on other tokens."""

from collections.abc import Callable
from typing import Any, final

from torch import Tensor

from bicam.tracing.passes import Flow, Pass, Plan
from bicam.tracing.structure import Structure


@final
class Bypass(Pass):
    """Every block gives the same `tokens`, so only what follows the blocks does any work."""

    def __init__(self, structure: Structure, tokens: Tensor) -> None:
        super().__init__(structure, Plan(flow=Flow.FULL, tokens=True))
        self.tokens = tokens

    def run_block(self, forward: Callable[[Tensor], Any], tokens: Tensor) -> Any:
        site = self.next_site()
        assert site is not None
        assert site.block is not None
        results = site.block.results
        return self.tokens if results is None else (self.tokens, *[None] * (results - 1))
