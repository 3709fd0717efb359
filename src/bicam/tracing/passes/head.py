"""A pass that skips the blocks, to run a model's head on other tokens."""

from collections.abc import Callable
from typing import Any, final

from torch import Tensor

from bicam.tracing.calls.attention import Keep
from bicam.tracing.passes.general import Pass
from bicam.tracing.passes.options import Flow, PassOptions
from bicam.tracing.structure import Structure


@final
class HeadPass(Pass):
    """Every block but a pool gives the same `tokens`, so only the head does any work."""

    def __init__(self, structure: Structure, tokens: Tensor, keep: Keep) -> None:
        super().__init__(structure, PassOptions(keep, Flow.FULL, keeps_blocks=True))
        self.tokens = tokens

    def run_block(self, forward: Callable[[Tensor], Any], tokens: Tensor) -> Any:
        site = self.upcoming_site()
        assert site is not None
        if site.is_pool:
            return forward(tokens)
        self.next_site()
        assert site.block is not None
        results = site.block.results
        return self.tokens if results is None else (self.tokens, *[None] * (results - 1))
