"""Raw attention: the last layer's class-token row of `A`, averaged over heads."""

from torch import Tensor

from bicam.methods._method import CLASS_TOKEN, Method, always
from bicam.tracing import PassOptions, Tracer


def attention(tracer: Tracer) -> Tensor:
    row = tracer.structure.class_token
    options = PassOptions(lambda a: a.weights(row)[:, :, 0].mean(1), sites=tracer.structure.last(1))
    (layer,) = tracer.run_general(options).layers
    return layer.site.paint(layer.kept)


METHOD = Method(
    "attention", attention, False, by_class=False, poolings=CLASS_TOKEN, cost_of=always(memory=1)
)
