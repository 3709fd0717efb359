"""TS-CAM (Gao et al., ICCV 2021), on a model from `bicam train tscam`.

map = the class's semantic map * sum over layers of mean_h A[0, :]
"""

from typing import cast

from torch import Tensor

from bicam.methods._method import Method, always
from bicam.models.networks import TsCam
from bicam.tracing import Pass, PassOptions, Tracer


def tscam(tracer: Tracer) -> Tensor:
    network, class_maps = cast(TsCam, tracer.model.module), []

    def classify() -> Tensor:
        class_maps.append(network.class_maps(tracer.model.place(tracer.inputs.pixels)).float())
        return class_maps[0].mean((2, 3))

    row = tracer.structure.class_token
    options = PassOptions(lambda a: a.weights(row)[:, :, 0].mean(1))
    result = tracer.run(Pass(tracer.structure, options), classify)
    attention = result.total(layer.site.paint(layer.kept) for layer in result.layers)
    return tracer.scores(class_maps[0]) * attention[:, None]


METHOD = Method("tscam", tscam, signed=True, cost_of=always(memory=1), network=TsCam)
