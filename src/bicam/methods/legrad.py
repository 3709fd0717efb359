"""LeGrad (Bousselham et al., ICCV 2025).

y_l = the class's logit for the mean of layer l's output tokens
map = sum over layers of the mean over heads and queries of relu(dy_l / dA_l)

With an attention pool, y_l comes from pooling layer l's tokens, and A_l is the pool's attention.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bicam.errors import check_share
from bicam.methods._method import CLASS_TOKEN, Method
from bicam.tracing import (
    Attention,
    Flow,
    Layer,
    PassOptions,
    PassResult,
    Pooling,
    Tracer,
    weight_gradient,
)


def _positive_gradients(
    tracer: Tracer, logits: Tensor, layers: list[Layer], rivals: float
) -> Tensor:
    result = PassResult(logits, layers)

    def read(gradients: Sequence[Tensor]) -> Tensor:
        pulls = (weight_gradient(g, layer.kept) for g, layer in zip(gradients, layers, strict=True))
        pairs = zip(layers, pulls, strict=True)
        return result.total(layer.site.paint(pull.relu_().mean((1, 2))) for layer, pull in pairs)

    return result.maps(tracer.scores(logits, rivals), read)


def _pooling_each_layer(tracer: Tracer, rivals: float) -> Tensor:
    blocks = [site for site in tracer.structure.sites if not site.is_pool]
    if not blocks:
        result = tracer.run_general(PassOptions(Attention.values, Flow.CUT))
        return _positive_gradients(tracer, result.logits, result.layers, rivals)
    maps = []
    for layer in tracer.run_general(PassOptions(sites=blocks, keeps_blocks=True)).layers:
        pooled = tracer.run_head(layer.result, Attention.values)
        maps.append(_positive_gradients(tracer, pooled.logits, pooled.layers, rivals))
    return torch.stack(maps).sum(0)


def legrad(tracer: Tracer, *, rivals: float = 0.0) -> Tensor:
    if tracer.structure.pooling is Pooling.ATTENTION:
        return _pooling_each_layer(tracer, rivals)
    result = tracer.run_general(PassOptions(Attention.values, Flow.CUT, keeps_blocks=True))

    def own_map(layer: Layer) -> Tensor:
        assert layer.site.block is not None
        logits = tracer.run_head(layer.site.block.averaged(layer.result), Attention.values).logits
        return _positive_gradients(tracer, logits, [layer], rivals)

    return result.total(map(own_map, result.layers))


METHOD = Method(
    "legrad",
    legrad,
    signed=False,
    poolings=CLASS_TOKEN | {Pooling.PATCHES, Pooling.ATTENTION},
    needs="a final norm and head that can classify the tokens of every layer",
    checks={"rivals": check_share},
)
