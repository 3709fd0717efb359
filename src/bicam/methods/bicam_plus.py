"""`bicam+`, this project's method: BiCAM's sum at BiCAM's cost, with four changes.

    y = z_c - rivals * logsumexp of the other logits          (on a sigmoid head, y = z_c)
    e[i, j] = V[j] . g(O)[i], under LibraGrad's rules for norms and gates
    map[j] = sum over l, h, i of alpha[i, j] * (e[i, j] - centring * sum_k alpha[i, k] e[i, k])

with `alpha = softmax(S / temperature)` over the last two thirds of the layers, then smoothed.

`thorough` also lets the gradient through `V`, adds each token's input . gradient, and averages
over four placements of the patch grid. `fine` lets it through `V` too, and adds each pixel's term.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.errors import BicamError, check_positive, check_share, check_switch
from bicam.methods._method import Cost, Method
from bicam.methods._pixels import blurred, fine_grid, hides_evidence, pixel_terms
from bicam.methods.bicam import WINDOW, evidence, rules_for, tempered
from bicam.tracing import Flow, Plan, Pooling, Rules, Structure, Tracer

RIVALS = 0.7
SHIFTS = ((0, 0), (-1, -1), (1, 0), (0, 1))
"""Down and across, in thirds of a cell."""
CLIP = 0.9


class Tuning(NamedTuple):
    temperature: float
    centring: float
    smoothing: float


def _resample(maps: Tensor, down: Sequence[float], across: Sequence[float]) -> Tensor:
    """Mix each cell with its two neighbours along each axis. The edges repeat."""
    rows, cols = maps.shape[-2:]
    with torch.autocast(maps.device.type, enabled=False):
        return _mixing(rows, *down).to(maps) @ maps @ _mixing(cols, *across).to(maps).T


def _mixing(cells: int, before: float, after: float) -> Tensor:
    own = torch.eye(cells)
    padded = torch.cat([own[:1], own, own[-1:]])
    return (1 - before - after) * own + before * padded[:-2] + after * padded[2:]


def _shifted_view(
    tracer: Tracer, shift: Sequence[int], rules: Rules, rivals: float, tuning: Tuning
) -> Tensor:
    """Both terms `[images, classes, 2, rows, cols]` of a shifted input, moved back."""
    structure, inputs = tracer.structure, tracer.inputs.pixels
    sites = structure.last_share(WINDOW)
    finest = max((site.grid for site in structure.sites if site in sites), key=lambda g: g.size)
    cell = [axis.pitch for axis in finest]
    down, across = pixels = [
        round(thirds * side / 3) for thirds, side in zip(shift, cell, strict=True)
    ]
    shifted = F.pad(inputs, (across, -across, down, -down), mode="replicate")
    trace = tracer.trace(
        Plan(tempered(structure.rows, tuning.temperature), Flow.VALUES, sites, rules, True), shifted
    )
    count = len(trace.layers)

    def read(gradients: Sequence[Tensor]) -> Tensor:
        tokens = trace.input_terms(gradients[count:])
        attended = evidence(trace, gradients[:count], structure.rows, tuning.centring)
        return torch.stack([attended, tokens], dim=1)

    at = [layer.output for layer in trace.layers] + [layer.input for layer in trace.layers]
    maps = trace.maps(tracer.scores(trace.logits, rivals), read, at)
    moved = [p / side for p, side in zip(pixels, cell, strict=True)]
    return _resample(maps, *((max(-m, 0), max(m, 0)) for m in moved))


def _thorough(tracer: Tracer, rules: Rules, rivals: float, tuning: Tuning) -> Tensor:
    views = [_shifted_view(tracer, shift, rules, rivals, tuning) for shift in SHIFTS]
    attended, tokens = torch.stack(views).mean(0).unbind(2)
    # A few background tokens serve as scratch space, and their terms dwarf the rest.
    limit = tokens.abs().flatten(2).quantile(CLIP, dim=2)[..., None, None]
    tokens = tokens.clamp(-limit, limit)
    sizes = [term.abs().sum((2, 3), keepdim=True) for term in (attended, tokens)]
    return (attended + tokens * sizes[0] / sizes[1].clamp(min=1e-30)) / 2


def _fine(tracer: Tracer, rules: Rules, rivals: float, tuning: Tuning) -> Tensor:
    """The usual sum and the pixels' terms, from one pass whose gradient reaches the input."""
    structure, pixels = tracer.structure, tracer.inputs.pixels.clone().requires_grad_()
    grid = tracer.own_grid = fine_grid(pixels.shape[2:])
    keep, sites = tempered(structure.rows, tuning.temperature), structure.last_share(WINDOW)
    trace = tracer.trace(Plan(keep, Flow.VALUES, sites, rules), pixels)

    def read(gradients: Sequence[Tensor]) -> Tensor:
        attended = evidence(trace, gradients[1:], structure.rows, tuning.centring)
        return blurred(pixel_terms(pixels, gradients[0], grid) + trace.grid.move(attended, grid))

    at = [pixels] + [layer.output for layer in trace.layers]
    return trace.maps(tracer.scores(trace.logits, rivals), read, at)


def _usual(structure: Structure) -> Tuning:
    """Where a pool's attention alone makes the map, it needs other settings than a stack does."""
    if structure.pooling is not Pooling.ATTENTION:
        return Tuning(temperature=2.0, centring=0.5, smoothing=0.25)
    if structure.has_class_attention:
        return Tuning(temperature=2.0, centring=0.0, smoothing=0.5)
    return Tuning(temperature=4.0, centring=0.75, smoothing=0.5)


def bicam_plus(
    tracer: Tracer,
    *,
    thorough: bool = False,
    fine: bool | None = None,
    balanced: bool = True,
    rivals: float = RIVALS,
    temperature: float | None = None,
    centring: float | None = None,
    smoothing: float | None = None,
) -> Tensor:
    structure, given = tracer.structure, (temperature, centring, smoothing)
    pairs = zip(given, _usual(structure), strict=True)
    tuning = Tuning(*(usual if own is None else own for own, usual in pairs))
    rows, rules = structure.rows, rules_for(structure, balanced)
    if thorough and fine:
        raise BicamError("thorough and fine are two kinds of map: choose one")
    if thorough:
        return _thorough(tracer, rules, rivals, tuning)
    if hides_evidence(structure, tracer.modules) if fine is None else fine:
        return _fine(tracer, rules, rivals, tuning)
    trace = tracer.cut(tempered(rows, tuning.temperature), structure.last_share(WINDOW), rules)
    maps = trace.linear_maps(
        tracer.scores(trace.logits, rivals), lambda g: evidence(trace, g, rows, tuning.centring)
    )
    return _resample(maps, *[(tuning.smoothing / 2, tuning.smoothing / 2)] * 2)


def _cost(settings: Mapping[str, Any]) -> Cost:
    return Cost(4) if settings["thorough"] else Cost(4 if settings["fine"] else 1, linear=True)


METHOD = Method(
    "bicam+",
    bicam_plus,
    signed=True,
    cost_of=_cost,
    checks={
        **dict.fromkeys(("thorough", "fine", "balanced"), check_switch),
        **dict.fromkeys(("rivals", "centring", "smoothing"), check_share),
        "temperature": check_positive,
    },
)
