"""What a method is given: passes over a batch, and the scores that it must explain."""

from collections.abc import Callable, Collection
from typing import Protocol, final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bicam.errors import BicamError, NotFiniteError
from bicam.images import Inputs
from bicam.models import EMBEDDING, Model, Readout
from bicam.tracing.calls.attention import Keep
from bicam.tracing.passes.fast import FastPass
from bicam.tracing.passes.general import Pass
from bicam.tracing.passes.head import HeadPass
from bicam.tracing.passes.options import Flow, PassOptions
from bicam.tracing.passes.result import PassResult
from bicam.tracing.places.grids import Grid
from bicam.tracing.probing.probe import structure_of
from bicam.tracing.rules.holding import Rules
from bicam.tracing.structure import Changed, Site, Structure


class Asked(Protocol):
    """What the user wants explained."""

    @property
    def others(self) -> Callable[[Tensor], Tensor] | None:
        """From embeddings, those whose cosines with them are the columns."""

    @property
    def with_contrasts(self) -> bool:
        """Whether the classes' scores are followed by their differences to the first class."""

    def choose(self, logits: Tensor, readout: Readout) -> tuple[Tensor, Tensor | None]:
        """The columns to explain `[images, classes]`, and any to compare with `[images, 1]`."""


@final
class Tracer:
    """One batch on one frozen model. The first pass fixes `logits`, `classes` and `versus`."""

    logits: Tensor
    classes: Tensor
    versus: Tensor | None

    def __init__(
        self, model: Model, modules: list[nn.Module], inputs: Inputs, asked: Asked, again: bool
    ) -> None:
        self.model, self.modules, self.inputs, self._asked = model, modules, inputs, asked
        self.structure: Structure = structure_of(model, modules, inputs, again)
        self.took_fast_path = False
        self.own_grid: Grid | None = None
        """Set by a method whose map lies on no site's grid."""
        self._is_second_try = again
        self._neutral: Tensor | None = None
        self._others: Tensor | None = None
        if self.structure.readout.task == EMBEDDING and not asked.others:
            raise BicamError(f"{model.name} gives an embedding, which has no classes: use compare")

    def forward(self, pixels: Tensor | None = None) -> Tensor:
        """The model's columns for the batch, or for changed copies of its images."""
        inputs = self.inputs if pixels is None else self.inputs.showing(pixels)
        reading = self.model.read(inputs, self.structure.unsquashed)
        self._neutral = reading.neutral
        return reading.columns

    def run(self, traced: Pass, forward: Callable[[], Tensor] | None = None) -> PassResult:
        """Any kind of pass, by default over the batch."""
        if traced.options.keeps_blocks and not all(site.block for site in traced.sites):
            raise BicamError(
                f"this method reads the tokens between blocks, and not every attention of "
                f"{self.model.name} has a module around it that holds its residual sum and keeps "
                "its shape: use bicam, or bicam+ without thorough or direct"
            )
        logits = traced.run(forward or self.forward)
        self.choose_classes(logits)
        return PassResult(logits, traced.layers)

    def run_general(self, options: PassOptions, pixels: Tensor | None = None) -> PassResult:
        """One pass by the general path."""
        return self.run(Pass(self.structure, options), lambda: self.forward(pixels))

    def run_cut(
        self, keep: Keep, sites: Collection[Site], rules: Rules, pixels: Tensor | None = None
    ) -> PassResult:
        """One pass with attention cut at these sites, on the fast path where it applies."""
        structure = self.structure
        if not (read := {site for site in sites if site.is_read}):
            raise BicamError(f"the head of {self.model.name} reads none of these layers")
        options = PassOptions(keep, Flow.CUT, read, rules)
        if structure.dead_ends is None:  # The probe found that the fast path does not apply.
            return self.run_general(options, pixels)
        fast = FastPass(structure, options)
        logits = fast.run(lambda: self.forward(pixels))
        has_new_dead_ends = bool(fast.dead_ends - structure.dead_ends)
        if not has_new_dead_ends and logits.isfinite().all():
            self.choose_classes(logits)
            self.took_fast_path = True
            return PassResult(logits, fast.layers, is_fast=True)
        if not self._is_second_try:
            raise Changed  # The head may have started to read patches.
        return self.run_general(options, pixels)

    def run_head(self, tokens: Tensor, keep: Keep) -> PassResult:
        """What the final norm, any pool and the head give if the blocks end in these tokens."""
        return self.run(HeadPass(self.structure, tokens, keep))

    def choose_classes(self, logits: Tensor) -> None:
        """Check a pass's output and, the first time, answer the question from it."""
        if not logits.isfinite().all():
            raise NotFiniteError(f"the output of {self.model.name} holds NaN or infinity")
        if not hasattr(self, "logits"):
            self.logits = logits.detach()
            if self._asked.others:
                self._others = F.normalize(self._asked.others(self.logits))
                self.logits = self._cosines(self.logits)
            self.classes, self.versus = self._asked.choose(self.logits, self.structure.readout)

    def _cosines(self, embeddings: Tensor) -> Tensor:
        """With the length held: the true gradient would remove the direction that is shared."""
        assert self._others is not None
        length = embeddings.detach().norm(dim=1, keepdim=True).clamp(min=1e-12)
        with torch.autocast(embeddings.device.type, enabled=False):
            return embeddings / length @ self._others.T

    def scores(self, per_class: Tensor, rivals: float = 0.0) -> Tensor:
        """From `[images, all classes, ...]`, the explained classes' entries, less `versus`'s.

        With no `versus`, each class stands against that share of its rivals, if it has any, and
        each prompt against the neutral logit of the latest pass.
        """
        per_class = per_class if self._others is None else self._cosines(per_class)
        image = torch.arange(len(per_class), device=per_class.device)[:, None]
        if self.versus is not None:
            return per_class[image, self.classes] - per_class[image, self.versus]
        against = self.structure.readout.against_rivals(per_class, rivals, self._neutral)
        if not self._asked.with_contrasts:
            return against[image, self.classes]
        chosen = per_class[image, self.classes]
        return torch.cat([against[image, self.classes], chosen - chosen[:, :1]], dim=1)
