"""AG-CAM (Leem and Seo, AAAI 2024), with the full gradient.

map = sum over layers and heads of sigmoid(S[0, :]) * relu(g(A)[0, :])
"""

from collections.abc import Sequence

from torch import Tensor

from bicam.errors import check_share
from bicam.methods._method import CLASS_TOKEN, Method
from bicam.tracing import Flow, PassOptions, Tracer, weight_gradient


def agcam(tracer: Tracer, *, rivals: float = 0.0) -> Tensor:
    row = tracer.structure.class_token
    result = tracer.run_general(
        PassOptions(lambda a: (a.scores(row).sigmoid(), a.value.detach()), Flow.FULL)
    )

    def read(gradients: Sequence[Tensor]) -> Tensor:
        maps = []
        for layer, gradient in zip(result.layers, gradients, strict=True):
            gate, values = layer.kept
            pull = weight_gradient(gradient[:, :, row], values)
            maps.append(layer.site.paint((gate * pull.relu()).sum((1, 2))))
        return result.total(maps)

    return result.maps(tracer.scores(result.logits, rivals), read)


METHOD = Method("agcam", agcam, signed=False, poolings=CLASS_TOKEN, checks={"rivals": check_share})
