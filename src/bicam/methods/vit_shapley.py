"""ViT-Shapley (Covert et al., ICLR 2023), on a model from `bicam train shapley`.

The explainer's values are in probability, and sum to the surrogate's `v(all) - v(none)`.
"""

from typing import cast

from torch import Tensor

from bicam.methods._method import Method, always
from bicam.models.networks import VitShapley
from bicam.tracing import Tracer


def vit_shapley(tracer: Tracer) -> Tensor:
    network, model = cast(VitShapley, tracer.model.module), tracer.model
    inputs = model.place(tracer.inputs.pixels)
    tracer.choose_classes(tracer.forward())
    full = tracer.structure.readout.probabilities(network.surrogate_logits(inputs))
    return tracer.scores(network.shapley_values(inputs, full)).unflatten(2, network.grid)


METHOD = Method(
    "vit-shapley", vit_shapley, signed=True, cost_of=always(memory=1), network=VitShapley
)
