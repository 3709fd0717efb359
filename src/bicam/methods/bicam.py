"""BiCAM (Su and Luo, PAKDD 2026, arXiv 2603.01605).

    map[j] = sum over layers, heads and the rows i that the head reads
             of softmax(S[i] / T)[j] * (V[j] . g(O)[i])

No gradient goes back through an attention branch. Where the head pools patches, each norm's
scale is held constant; the plain gradient would paint the named object blue there.
"""

from collections.abc import Sequence

from torch import Tensor

from bicam.errors import BicamError, check_count, check_positive
from bicam.methods._method import Method
from bicam.tracing import HELD_NORMS, Keep, Layer, Rules, Trace, Tracer, weight_gradient


def window(depth: int) -> int:
    return round(2 * depth / 3)


def tempered(rows: int | None, temperature: float) -> Keep:
    return lambda attention: (attention.weights(rows, temperature), attention.values())


def terms(layer: Layer, gradient: Tensor) -> Tensor:
    """`alpha[i, j] * (V[j] . g(O)[i])` per head, for a layer that kept what `tempered` picks."""
    weights, values = layer.kept
    return weights * weight_gradient(gradient[..., : weights.shape[2], :], values)


def evidence(trace: Trace, gradients: Sequence[Tensor], centring: float = 0.0) -> Tensor:
    """The formula's sum. `centring` takes that share of each query's mean off its terms."""
    maps = []
    for layer, gradient in zip(trace.layers, gradients, strict=True):
        each = terms(layer, gradient)
        if centring:
            each = each.addcmul_(layer.kept[0], each.sum(-1, keepdim=True), value=-centring)
        maps.append(layer.place.paint(each.sum((-3, -2))))
    return trace.total(maps)


def bicam(tracer: Tracer, *, layers: int | None = None, temperature: float = 2.0) -> Tensor:
    depth, rows = tracer.layout.depth, tracer.layout.rows
    if layers is not None and layers > depth:
        raise BicamError(f"layers is {layers}, but the model has {depth}")
    rules = Rules() if rows else HELD_NORMS
    trace = tracer.cut(tempered(rows, temperature), layers or window(depth), rules)
    return trace.linear_maps(tracer.scores(trace.logits), lambda g: evidence(trace, g))


METHOD = Method(
    "bicam",
    bicam,
    signed=True,
    memory=1,
    linear=True,
    checks={"layers": check_count, "temperature": check_positive},
)
