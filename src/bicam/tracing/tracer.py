"""What a method is given: passes over a batch, and gradients of the scores it must explain."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor, nn

from bicam.errors import NotFiniteError
from bicam.models import SINGLE_LABEL, Model
from bicam.tracing.attention import Keep
from bicam.tracing.layout import Layout, layout_of
from bicam.tracing.passes import Flow, Layer, Pass, Plan
from bicam.tracing.replay import Replay
from bicam.tracing.rules import Rules
from bicam.tracing.variants import Bypass

Read = Callable[[Sequence[Tensor]], Tensor]
_CHUNK = 256


@final
@dataclass
class Trace:
    logits: Tensor
    layers: list[Layer]
    replayed: bool = False

    def total(self, maps: Iterable[Tensor]) -> Tensor:
        """Sum one map per layer on the finest of their grids."""
        finest = self.layers[0].place
        first, *rest = (
            layer.place.refine(values, finest)
            for layer, values in zip(self.layers, maps, strict=True)
        )
        return sum(rest, first)

    def input_terms(self, gradients: Sequence[Tensor]) -> Tensor:
        """Each token's input . gradient, summed over the layers of a pass that kept its tokens."""
        terms = []
        for layer, gradient in zip(self.layers, gradients, strict=True):
            term = (layer.input.detach().float() * gradient).sum(-1).flatten(1)
            terms.append(layer.place.paint_tokens(term))
        return self.total(terms)

    def maps(self, scores: Tensor, read: Read, at: Sequence[Tensor] | None = None) -> Tensor:
        """`[images, classes, rows, cols]`, by one backward pass per class.

        `read` turns the gradients at each layer's output (or `at` other tensors) into a map.
        """
        at = [layer.output for layer in self.layers] if at is None else at
        with torch.autocast(scores.device.type, enabled=False):
            maps = [read(gradients(score.sum(), at)).detach() for score in scores.unbind(1)]
        return torch.stack(maps, dim=1)

    def linear_maps(self, scores: Tensor, read: Read) -> Tensor:
        """As `maps`, for a `read` that is linear and allows a leading axis on the gradients.

        On the fast path many classes go back together. With more classes than patches, the
        patches go forward instead, so the cost does not grow with the head.
        """
        if not self.replayed or scores.shape[1] == 1:
            return self.maps(scores, read)
        outputs, grid = [layer.output for layer in self.layers], self.layers[0].place.grid
        with torch.autocast(scores.device.type, enabled=False):
            if scores.shape[1] > grid[0] * grid[1]:
                return _by_patch(scores, outputs, read, grid)
            back = torch.func.vmap(lambda seed: gradients(scores, outputs, seed))
            maps = [read(back(seeds)) for seeds in _one_hots(scores, scores.shape[1])]
        return torch.cat(maps).movedim(0, 1)


def gradients(of: Any, at: Any, seed: Any = None) -> tuple[Tensor, ...]:
    return torch.autograd.grad(of, at, seed, retain_graph=True, materialize_grads=True)


def _one_hots(like: Tensor, count: int) -> Iterable[Tensor]:
    """The identity matrix in chunks of `[chunk, images, count]`."""
    for chunk in torch.eye(count, device=like.device).split(_CHUNK):
        yield chunk[:, None].expand(-1, len(like), -1)


def _logsumexp_of_others(logits: Tensor) -> Tensor:
    """`log(1 - p)` is accurate for all but the top class, which is summed afresh."""
    top = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, logits.argmax(1, True), True)
    but_top = logits.masked_fill(top, -torch.inf).logsumexp(1, keepdim=True)
    rest = logits.logsumexp(1, keepdim=True) + (-logits.softmax(1).masked_fill(top, 0)).log1p()
    return torch.where(top, but_top, rest)


def _by_patch(scores: Tensor, outputs: list[Tensor], read: Read, grid: tuple[int, int]) -> Tensor:
    """The map is linear in the seed, so differentiating the backward pass runs it forwards."""
    seed = torch.zeros_like(scores, requires_grad=True)
    pulled = torch.autograd.grad(scores, outputs, seed, create_graph=True)
    push = torch.func.vmap(lambda tangents: gradients(pulled, seed, tangents)[0])
    columns = []
    for patches in _one_hots(scores, grid[0] * grid[1]):
        slots = [o.new_zeros(len(patches), *o.shape, requires_grad=True) for o in outputs]
        columns.append(push(torch.autograd.grad(read(slots).flatten(2), slots, patches)))
    return torch.cat(columns).detach().movedim(0, 2).unflatten(2, grid)


@final
class Tracer:
    """One batch on one frozen model. The first pass fixes `logits`, `classes` and `versus`.

    `choose` turns logits into the classes to explain `[images, classes]`, and the class that
    each image's are compared with `[images, 1]`, if any.
    """

    logits: Tensor
    classes: Tensor
    versus: Tensor | None

    def __init__(
        self,
        model: Model,
        modules: list[nn.Module],
        inputs: Tensor,
        choose: Callable[[Tensor], tuple[Tensor, Tensor | None]],
    ) -> None:
        self.model, self.modules, self._choose = model, modules, choose
        self.inputs = inputs.clone() if inputs.is_inference() else inputs
        self.layout: Layout = layout_of(model, modules, self.inputs)
        self.replayed = False

    def run(self, watcher: Pass, inputs: Tensor | None = None, forward: Any = None) -> Trace:
        inputs = self.inputs if inputs is None else inputs
        logits = watcher.watch(self.modules, forward or self.model, inputs)
        self.settle(logits)
        return Trace(logits, watcher.layers)

    def trace(self, plan: Plan, inputs: Tensor | None = None) -> Trace:
        """One pass by the general path, on the batch or on a changed copy of it."""
        return self.run(Pass(plan), inputs)

    def cut(self, keep: Keep, last: int, rules: Rules, inputs: Tensor | None = None) -> Trace:
        """One pass with attention cut in the `last` layers, on the fast path where it applies."""
        layout = self.layout
        plan = Plan(keep, Flow.CUT, max(layout.depth - last, layout.first_read), rules)
        if not layout.fast:
            return self.trace(plan, inputs)
        assert layout.rows is not None
        replay, logits = Replay(plan, layout.rows, layout.depth), None
        # If the fault is not the replay's, the general path meets it too.
        with suppress(Exception):
            logits = replay.watch(
                self.modules, self.model, self.inputs if inputs is None else inputs
            )
        if logits is not None and logits.isfinite().all():
            self.settle(logits)
            self.replayed = True
            return Trace(logits, replay.layers, replayed=True)
        self.layout = layout_of(self.model, self.modules, self.inputs, again=True)
        if (self.layout.pooling, self.layout.rows) != (layout.pooling, layout.rows):
            raise Changed
        return self.trace(plan, inputs)

    def head(self, tokens: Tensor) -> Tensor:
        """The logits that the final norm and the head give if the blocks end in these tokens."""
        return Bypass(tokens).watch(self.modules, self.model, self.inputs)

    def settle(self, logits: Tensor) -> None:
        if not logits.isfinite().all():
            raise NotFiniteError(f"the output of {self.model.name} holds NaN or infinity")
        if not hasattr(self, "logits"):
            self.logits = logits.detach()
            self.classes, self.versus = self._choose(self.logits)

    def scores(self, per_class: Tensor, rivals: float = 0.0) -> Tensor:
        """From `[images, all classes, ...]`, the explained classes' entries, less `versus`'s.

        With no `versus`, a softmax head's logit loses `rivals` times the logsumexp of the others.
        At 1 that is the class's log-odds.
        """
        if rivals and self.versus is None and self.model.task == SINGLE_LABEL:
            per_class = per_class - rivals * _logsumexp_of_others(per_class)
        image = torch.arange(len(per_class), device=per_class.device)[:, None]
        chosen = per_class[image, self.classes]
        return chosen if self.versus is None else chosen - per_class[image, self.versus]


class Changed(Exception):
    """The model's layout is not the remembered one. The method must start again."""
