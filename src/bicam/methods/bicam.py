"""BiCAM (Su and Luo, PAKDD 2026, arXiv 2603.01605).

    map[j] = sum over layers, heads and the rows i that the head reads
             of softmax(S[i] / T)[j] * (V[j] . g(O)[i])

No gradient goes back through an attention branch. Where the head pools patches, each norm's
scale is held constant; the plain gradient would paint the named object blue there.
"""

from collections.abc import Sequence

from torch import Tensor

from bicam.errors import BicamError, check_count
from bicam.methods._method import Method, check_positive
from bicam.tracing import HELD_NORMS, Rules, Trace, Tracer, weight_gradient


def evidence(trace: Trace, gradients: Sequence[Tensor]) -> Tensor:
    """The formula's sum, for layers that kept their weights and values."""
    maps = []
    for layer, gradient in zip(trace.layers, gradients, strict=True):
        weights, values = layer.kept
        pull = weight_gradient(gradient[..., : weights.shape[2], :], values)
        maps.append(layer.place.paint((weights * pull).sum((-3, -2))))
    return trace.total(maps)


def bicam(tracer: Tracer, *, layers: int | None = None, temperature: float = 2.0) -> Tensor:
    depth, rows = tracer.layout.depth, tracer.layout.rows
    if layers is not None and layers > depth:
        raise BicamError(f"layers is {layers}, but the model has {depth}")
    trace = tracer.cut(
        lambda attention: (attention.weights(rows, temperature), attention.values()),
        last=layers or round(2 * depth / 3),
        rules=Rules() if rows else HELD_NORMS,
    )
    return trace.linear_maps(tracer.scores(trace.logits), lambda g: evidence(trace, g))


METHOD = Method(
    "bicam",
    bicam,
    signed=True,
    memory=1,
    checks={"layers": check_count, "temperature": check_positive},
)
