"""Beyond Intuition (Chen et al., TMLR 2023).

R = I, then R += M_l R from a third (head-wise) or half (token-wise) of the depth on
head-wise:   M_l = the heads' A, weighted by mean |A^T g(A)|
token-wise:  M_l = mean_h(A) diag(|V_j W_O| / |x_j|)
map = R[0] * mean_h relu(mean over scalings of the input of g(A_last)[0])
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from bicam.errors import check_choice, check_count, check_share
from bicam.methods._method import CLASS_TOKEN, Method
from bicam.methods.rollout import roll_out
from bicam.tracing import (
    HELD_LENGTHS,
    Attention,
    Flow,
    PassOptions,
    Site,
    Structure,
    Tracer,
    weight_gradient,
)


def _from(structure: Structure, share: float) -> frozenset[Site]:
    """The layers from that share of the depth on, counting from 1."""
    return structure.last(structure.depth - round(structure.depth * share) + 1)


def _head_wise(tracer: Tracer, rivals: float) -> Tensor:
    sites = _from(tracer.structure, 1 / 3)
    result = tracer.run_general(
        PassOptions(lambda a: (a.weights(), a.value.detach()), Flow.FULL, sites)
    )

    def read(gradients: Sequence[Tensor]) -> Tensor:
        mixings = []
        for layer, gradient in zip(result.layers, gradients, strict=True):
            weights, values = layer.kept
            pull = weight_gradient(weights.mT @ gradient.float(), values)
            importance = pull.abs().mean((2, 3), keepdim=True)
            importance = importance / importance.sum(1, keepdim=True).clamp(min=1e-30)
            mixings.append((weights * importance).sum(1))
        return roll_out(mixings, tracer.structure)

    return result.maps(tracer.scores(result.logits, rivals), read)


def _token_wise(tracer: Tracer) -> Tensor:
    sites = _from(tracer.structure, 1 / 2)
    options = PassOptions(
        lambda a: (a.weights().mean(1), a.values()), sites=sites, keeps_blocks=True
    )
    mixings = []
    for layer in tracer.run_general(options).layers:
        weights, values = layer.kept
        block, values = layer.site.block, values.transpose(1, 2).flatten(2)
        assert block is not None
        project = block.projection or torch.nn.Identity()
        moved = project(values) - project(torch.zeros_like(values[:, :1]))
        lengths = block.tokens.by_image(layer.input.float().norm(dim=-1))
        ratio = moved.float().norm(dim=-1) / lengths.clamp(min=1e-30)
        mixings.append(weights * ratio[:, None])
    return roll_out(mixings, tracer.structure)[:, None]


def _last_gradient(tracer: Tracer, scale: float, rivals: float) -> Tensor:
    """`g(A_last)[0]`. No attention lies above it, so cutting attention changes nothing."""
    structure = tracer.structure
    result = tracer.run_cut(
        Attention.values, structure.last(1), HELD_LENGTHS, tracer.inputs.pixels * scale
    )
    row = slice(1) if result.is_fast else structure.class_token  # The fast path starts at that row.
    values = result.layers[0].kept
    scores = tracer.scores(result.logits, rivals)
    return result.maps(scores, lambda g: weight_gradient(g[0][:, :, row], values)[:, :, 0])


def beyond_intuition(
    tracer: Tracer, *, variant: str = "head", steps: int = 20, rivals: float = 0.0
) -> Tensor:
    perception = _head_wise(tracer, rivals) if variant == "head" else _token_wise(tracer)
    along = [_last_gradient(tracer, step / (steps - 1), rivals) for step in range(steps)]
    feedback = torch.stack(along).mean(0).relu().mean(2)
    return tracer.structure.sites[-1].paint(perception * feedback)


METHOD = Method(
    "beyond-intuition",
    beyond_intuition,
    signed=False,
    poolings=CLASS_TOKEN,
    checks={
        "variant": partial(check_choice, choices=("head", "token")),
        "steps": partial(check_count, least=2),
        "rivals": check_share,
    },
)
