"""LeGrad (Bousselham et al., ICCV 2025).

y_l = the class's logit for the mean of layer l's output tokens
map = sum over layers of the mean over heads and queries of relu(dy_l / dA_l)
"""

from torch import Tensor

from bicam.methods._method import CLASS_TOKEN, Method
from bicam.tracing import Attention, Flow, Layer, Plan, Pooling, Tracer, weight_gradient


def legrad(tracer: Tracer) -> Tensor:
    trace = tracer.trace(Plan(Attention.values, Flow.CUT, tokens=True))

    def own_map(layer: Layer) -> Tensor:
        assert layer.site.block is not None
        logits = tracer.head(layer.site.block.averaged(layer.result))
        return trace.maps(
            tracer.scores(logits),
            lambda g: layer.site.paint(weight_gradient(g[0], layer.kept).relu_().mean((1, 2))),
            at=[layer.output],
        )

    return trace.total(map(own_map, trace.layers))


METHOD = Method(
    "legrad",
    legrad,
    signed=False,
    poolings=CLASS_TOKEN | {Pooling.PATCHES},
    needs="a final norm and head that can classify the mean token of every layer",
)
