"""Attention rollout (Abnar and Zuidema, ACL 2020).

B_l = (mean_h A + I) / 2;  the map is row 0 of B_L ... B_1
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bicam.methods._method import CLASS_TOKEN, Method, always
from bicam.tracing import PassOptions, Structure, Tracer


def roll_out(mixings: Sequence[Tensor], structure: Structure) -> Tensor:
    """The class token's row of `(I + M_L) ... (I + M_1)`, as a chain of vector products."""
    row = torch.zeros_like(mixings[0][:, 0])
    row[:, structure.class_token] = 1
    for mixing in reversed(mixings):
        row = row + (row[:, :, None] * mixing).sum(1)
    return row


def rollout(tracer: Tracer) -> Tensor:
    layers = tracer.run_general(PassOptions(lambda attention: attention.weights().mean(1))).layers
    row = roll_out([layer.kept for layer in layers], tracer.structure)
    return layers[0].site.paint(row) / 2 ** len(layers)


METHOD = Method(
    "rollout", rollout, False, by_class=False, poolings=CLASS_TOKEN, cost_of=always(memory=1)
)
