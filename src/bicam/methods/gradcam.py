"""Grad-CAM (Selvaraju et al., ICCV 2017), at the output of the last block's first norm.

map[j] = relu(sum over channels c of x[j, c] * mean over patches k of g(x)[k, c])
"""

import torch
from torch import Tensor

from bicam.errors import check_share
from bicam.methods._features import Paint, feature_maps
from bicam.methods._method import Method, always
from bicam.tracing import Tracer


def _combine(tokens: Tensor, gradient: Tensor, paint: Paint) -> Tensor:
    by_channel = torch.func.vmap(paint, in_dims=-1)
    weights = by_channel(gradient).mean((2, 3), keepdim=True)
    return (by_channel(tokens) * weights).sum(0).relu()


def gradcam(tracer: Tracer, *, rivals: float = 0.0) -> Tensor:
    return feature_maps(tracer, "gradcam", rivals, _combine)


METHOD = Method(
    "gradcam", gradcam, signed=False, cost_of=always(memory=1), checks={"rivals": check_share}
)
