"""What a model's head reads, found by one probing pass and remembered while it holds."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, final
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from bicam.errors import BicamError, failing_as
from bicam.models import Model
from bicam.models.adapter import lineage
from bicam.models.registry import block_adapter
from bicam.tracing.alignment import check_alignment
from bicam.tracing.passes import Flow, Pass, Plan
from bicam.tracing.places import Place
from bicam.tracing.replay import Replay
from bicam.tracing.watcher import Call


class Pooling(Enum):
    TOKEN = "a class-token head"
    TOKEN_AND_PATCHES = "a head that reads the class token and the patches"
    PATCHES = "a head that pools patches"
    ATTENTION = "an attention-pooling head"
    WINDOWS = "shifted windows"


@final
@dataclass(frozen=True)
class Layout:
    places: tuple[Place, ...]
    patch_span: tuple[float, float]
    classes: int
    pooling: Pooling
    rows: int | None
    """How many leading tokens the head reads, or None if it reads patches."""
    first_read: int
    """The first layer that has a gradient when attention is cut."""
    one_logit: bool
    fast: bool = False

    @property
    def depth(self) -> int:
        return len(self.places)

    def extent(self, grid: tuple[int, ...]) -> tuple[float, float]:
        """How much of the input's height and width a map on this grid spans."""
        merged = next(place.merged for place in self.places if place.grid == grid)
        down, across = (
            round(n * merged * s, 9) for n, s in zip(grid, self.patch_span, strict=True)
        )
        return down, across


_known: WeakKeyDictionary[nn.Module, tuple[int, dict[Any, Layout]]] = WeakKeyDictionary()


def layout_of(
    model: Model, modules: list[nn.Module], inputs: Tensor, again: bool = False
) -> Layout:
    """The layout for inputs of this shape. `modules` comes from `model.frozen()`."""
    signature = _signature(modules)
    if again or _known.get(model.module, (None,))[0] != signature:
        _known[model.module] = signature, {}
    layouts = _known[model.module][1]
    if (shape := inputs.shape[1:]) not in layouts:
        noise = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
        layouts[shape] = _probe(model, modules, noise.to(model.device))
    if layouts[shape].one_logit:
        model.note_one_logit()
    return layouts[shape]


def _signature(modules: list[nn.Module]) -> int:
    """Changes with the modules, their hooks and their switches, such as timm's `global_pool`."""
    hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in modules]
    switches = [v for m in modules if m._modules for v in vars(m).values() if type(v) in _SWITCH]
    return hash((*map(id, modules), *hooks, *switches))


_SWITCH = {str, bool, int}


class _Probe(Pass):
    pooled = False

    def run_block(self, call: Call) -> Any:
        self.pooled = bool(lineage(call.block) & call.adapter.pools)
        return super().run_block(call)


def _probe(model: Model, modules: list[nn.Module], image: Tensor) -> Layout:
    if not any(block_adapter(module) for module in modules):
        raise BicamError(
            f"{model.name} has no attention block that bicam knows: it explains the vision "
            "transformers of timm, transformers and torchvision, not CNNs or other attention forms"
        )
    probe = _Probe(Plan(flow=Flow.CUT))
    with failing_as(f"{model.name} failed on an input of shape {list(image.shape)}"):
        logits = probe.watch(modules, model, image)
    if not probe.layers or not logits.requires_grad:
        raise BicamError(f"no gradient leads from the output of {model.name} to an attention block")
    if _last_arithmetic(logits.grad_fn).startswith(("Softmax", "Sigmoid")):
        raise BicamError(f"{model.name} returns probabilities: make it return logits")
    check_alignment(model, modules, image, probe.places[0], probe.patch_span)

    # NaN survives a product with zero, so this shows what is wired up whatever the weights are.
    outputs = [layer.output for layer in probe.layers]
    seed = torch.full_like(logits, torch.nan)
    gradients = torch.autograd.grad(logits, outputs, seed, allow_unused=True)
    read = [g.isnan().any((0, 1, 3)) for g in gradients if g is not None]
    first_read = next(i for i, gradient in enumerate(gradients) if gradient is not None)
    prefix, rows = probe.places[0].prefix, None
    if probe.pooled:
        pooling = Pooling.ATTENTION
    elif probe.places[0].windows:
        pooling = Pooling.WINDOWS
    elif prefix and not any(row[prefix:].any() for row in read):
        pooling = Pooling.TOKEN
        rows = 1 + max((i for i in range(prefix) if any(row[i] for row in read)), default=0)
    else:
        pooling = Pooling.TOKEN_AND_PATCHES if prefix and read[-1][0] else Pooling.PATCHES
    layout = Layout(
        tuple(probe.places),
        probe.patch_span,
        logits.shape[1],
        pooling,
        rows,
        first_read,
        model.one_logit,
    )
    return replace(layout, fast=_replays(model, modules, image, layout, logits.detach()))


def _last_arithmetic(node: Any) -> str:
    """The name of the last step that did more than reshape, cast or negate."""
    moves = ("Cat", "Neg", "ToCopy", "View", "Reshape", "Squeeze", "Unsqueeze", "Clone", "Alias")
    while (name := type(node).__name__).startswith((*moves, "Select", "Slice")):
        node = node.next_functions[0][0]
    return name


def _replays(
    model: Model, modules: list[nn.Module], image: Tensor, layout: Layout, expected: Tensor
) -> bool:
    """The probe showed that only the rows have a gradient. Do they also give the logits?"""
    if layout.rows is None:
        return False
    replay = Replay(Plan(flow=Flow.CUT), layout.rows, layout.depth)
    try:
        logits = replay.watch(modules, model, image)
    except Exception:
        return False
    exact = replay.layers[-1].output.dtype in (torch.float32, torch.float64)
    return bool((logits - expected).abs().max() <= (1e-3 if exact else 0.05) * expected.abs().max())
