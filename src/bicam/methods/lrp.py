"""Transformer attribution (Chefer et al., CVPR 2021). LRP is reported to be patented.

B_l = I + mean_h relu(g(A) * R(A));  the map is row 0 of B_L ... B_1
"""

import torch
from torch import Tensor

from bicam.errors import check_share
from bicam.methods._method import CLASS_TOKEN, Method, always
from bicam.methods.rollout import roll_out
from bicam.tracing import LrpPass, Tracer, gradients


def lrp(tracer: Tracer, *, rivals: float = 0.0) -> Tensor:
    relevance = LrpPass(tracer.structure, tracer.modules)
    result = tracer.run(relevance)
    weights, maps = [layer.output for layer in result.layers], []
    for score in tracer.scores(result.logits, rivals).unbind(1):
        pairs = zip(gradients(score.sum(), weights), relevance.relevances(score), strict=True)
        row = roll_out([(g.float() * r).relu_().mean(1) for g, r in pairs], tracer.structure)
        maps.append(result.layers[0].site.paint(row))
    return torch.stack(maps, dim=1)


METHOD = Method(
    "lrp",
    lrp,
    signed=False,
    poolings=CLASS_TOKEN,
    cost_of=always(memory=8),
    checks={"rivals": check_share},
)
