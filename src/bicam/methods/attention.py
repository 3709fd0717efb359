"""Raw attention: the last layer's class-token row of `A`, averaged over heads."""

from torch import Tensor

from bicam.methods._method import CLASS_TOKEN, Method
from bicam.tracing import Plan, Tracer


def attention(tracer: Tracer) -> Tensor:
    plan = Plan(lambda a: a.weights(1)[:, :, 0].mean(1), first=tracer.layout.depth - 1)
    (layer,) = tracer.trace(plan).layers
    return layer.place.paint(layer.kept)


METHOD = Method("attention", attention, False, by_class=False, poolings=CLASS_TOKEN, memory=1)
