"""BiCAM (Su and Luo, PAKDD 2026, arXiv 2603.01605).

    map[j] = sum over layers, heads and the rows i that the head reads
             of softmax(S[i] / T)[j] * (V[j] . g(O)[i])

No gradient goes back through an attention branch. Where the head pools patches, each norm's
scale is held constant; the plain gradient would paint the named object blue there.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from bicam.errors import BicamError, check_count, check_positive
from bicam.methods._method import Method, always
from bicam.models import EMBEDDING
from bicam.tracing import (
    ALL,
    BALANCED,
    HELD_LENGTHS,
    HELD_NORMS,
    Keep,
    Layer,
    PassResult,
    Rules,
    Structure,
    Tracer,
    weight_gradient,
)

WINDOW = 2 / 3
"""The share of the layers that count, from the top."""


def rules_for(structure: Structure, balanced: bool = False) -> Rules:
    """Held norms share out an output's distance from zero, which for a value means nothing."""
    if structure.readout.has_values:
        return HELD_LENGTHS
    if balanced:
        return BALANCED
    return HELD_LENGTHS if structure.rows and structure.readout.task != EMBEDDING else HELD_NORMS


def tempered(rows: slice | None, temperature: float) -> Keep:
    return lambda attention: (attention.weights(rows or ALL, temperature), attention.values())


def terms(layer: Layer, gradient: Tensor, rows: slice | None) -> Tensor:
    """`alpha[i, j] * (V[j] . g(O)[i])` per head, for a layer that kept what `tempered` picks."""
    weights, values = layer.kept
    if gradient.shape[-2] > weights.shape[-2]:  # The general path has every row's gradient.
        gradient = gradient[..., rows, :]
    return weights * weight_gradient(gradient, values)


def evidence(
    result: PassResult, gradients: Sequence[Tensor], rows: slice | None, centring: float = 0.0
) -> Tensor:
    """The formula's sum. `centring` takes that share of each query's mean off its terms."""
    maps = []
    for layer, gradient in zip(result.layers, gradients, strict=True):
        each = terms(layer, gradient, rows)
        if centring:
            shares = layer.kept[0]
            shares = shares if layer.site.is_softmax else F.normalize(shares, p=1, dim=-1)
            each = each.addcmul_(shares, each.sum(-1, keepdim=True), value=-centring)
        maps.append(layer.site.paint(each.sum((-3, -2))))
    return result.total(maps)


def bicam(tracer: Tracer, *, layers: int | None = None, temperature: float = 2.0) -> Tensor:
    structure, rows = tracer.structure, tracer.structure.rows
    if layers is not None and layers > structure.depth:
        raise BicamError(f"layers is {layers}, but the model has {structure.depth}")
    sites = structure.last(layers) if layers else structure.last_share(WINDOW)
    result = tracer.run_cut(tempered(rows, temperature), sites, rules_for(structure))
    return result.linear_maps(tracer.scores(result.logits), lambda g: evidence(result, g, rows))


METHOD = Method(
    "bicam",
    bicam,
    signed=True,
    cost_of=always(memory=1, linear=True),
    checks={"layers": check_count, "temperature": check_positive},
)
