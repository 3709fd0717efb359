"""What a method is given: passes over a batch, and the scores that it must explain."""

from collections.abc import Callable, Collection
from typing import final

import torch
from torch import Tensor, nn

from bicam.errors import BicamError, NotFiniteError
from bicam.images import Inputs
from bicam.models import Model, Readout
from bicam.tracing.attention import Keep
from bicam.tracing.bypass import Bypass
from bicam.tracing.fast import FastPass
from bicam.tracing.passes import Flow, Pass, Plan
from bicam.tracing.probe import structure_of
from bicam.tracing.rules import Rules
from bicam.tracing.structure import Changed, Site, Structure
from bicam.tracing.trace import Trace

Choose = Callable[[Tensor, Readout], tuple[Tensor, Tensor | None]]
"""Gives the columns to explain `[images, classes]`, and any to compare with `[images, 1]`."""


@final
class Tracer:
    """One batch on one frozen model. The first pass fixes `logits`, `classes` and `versus`."""

    logits: Tensor
    classes: Tensor
    versus: Tensor | None

    def __init__(
        self, model: Model, modules: list[nn.Module], inputs: Inputs, choose: Choose, again: bool
    ) -> None:
        self.model, self.modules, self.inputs, self._choose = model, modules, inputs, choose
        self.structure: Structure = structure_of(model, modules, inputs, again)
        self.took_fast_path = False
        self._is_second_try = again

    def forward(self, pixels: Tensor | None = None) -> Tensor:
        """The model's columns for the batch, or for changed copies of its images."""
        inputs = self.inputs if pixels is None else self.inputs.showing(pixels)
        return self.model.read(inputs, self.structure.unsquashed).columns

    def run(self, traced: Pass, forward: Callable[[], Tensor] | None = None) -> Trace:
        if traced.plan.tokens and not all(site.block for site in traced.sites):
            raise BicamError(
                f"this method reads the tokens between blocks, and not every attention of "
                f"{self.model.name} has a module around it that holds its residual sum and keeps "
                "its shape: use bicam+ or bicam"
            )
        logits = traced.run(forward or self.forward)
        self.settle(logits)
        return Trace(logits, traced.layers)

    def trace(self, plan: Plan, pixels: Tensor | None = None) -> Trace:
        """One pass by the general path."""
        return self.run(Pass(self.structure, plan), lambda: self.forward(pixels))

    def cut(
        self, keep: Keep, sites: Collection[Site], rules: Rules, pixels: Tensor | None = None
    ) -> Trace:
        """One pass with attention cut at these sites, on the fast path where it applies."""
        structure = self.structure
        if not (read := {site for site in sites if site.is_read}):
            raise BicamError(f"the head of {self.model.name} reads none of these layers")
        plan = Plan(keep, Flow.CUT, read, rules)
        if structure.dead_ends is None:
            return self.trace(plan, pixels)
        fast = FastPass(structure, plan)
        logits = fast.run(lambda: self.forward(pixels))
        if fast.dead_ends <= structure.dead_ends and logits.isfinite().all():
            self.settle(logits)
            self.took_fast_path = True
            return Trace(logits, fast.layers, narrow=True)
        if not self._is_second_try:
            raise Changed  # The head may have started to read patches.
        return self.trace(plan, pixels)

    def head(self, tokens: Tensor) -> Tensor:
        """The logits that the final norm and the head give if the blocks end in these tokens."""
        return Bypass(self.structure, tokens).run(self.forward)

    def settle(self, logits: Tensor) -> None:
        if not logits.isfinite().all():
            raise NotFiniteError(f"the output of {self.model.name} holds NaN or infinity")
        if not hasattr(self, "logits"):
            self.logits = logits.detach()
            self.classes, self.versus = self._choose(self.logits, self.structure.readout)

    def scores(self, per_class: Tensor, rivals: float = 0.0) -> Tensor:
        """From `[images, all classes, ...]`, the explained classes' entries, less `versus`'s.

        With no `versus`, each class stands against that share of its rivals, if it has any.
        """
        if self.versus is None:
            per_class = self.structure.readout.against_rivals(per_class, rivals)
        image = torch.arange(len(per_class), device=per_class.device)[:, None]
        chosen = per_class[image, self.classes]
        return chosen if self.versus is None else chosen - per_class[image, self.versus]
