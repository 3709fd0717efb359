"""Class-discriminative attention maps (Brocki et al., TMLR 2024).

Per token, activation . gradient at the output of the last block's first norm.
"""

from torch import Tensor

from bicam.errors import check_share
from bicam.methods._features import Paint, feature_maps
from bicam.methods._method import Method, always
from bicam.tracing import Tracer


def _combine(tokens: Tensor, gradient: Tensor, paint: Paint) -> Tensor:
    return paint((tokens * gradient).sum(-1))


def cdam(tracer: Tracer, *, rivals: float = 0.0) -> Tensor:
    return feature_maps(tracer, "cdam", rivals, _combine)


METHOD = Method("cdam", cdam, signed=True, cost_of=always(memory=1), checks={"rivals": check_share})
