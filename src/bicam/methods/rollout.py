"""Attention rollout (Abnar and Zuidema, ACL 2020).

B_l = (mean_h A + I) / 2;  the map is row 0 of B_L ... B_1
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bicam.methods._method import CLASS_TOKEN, Method
from bicam.tracing import Plan, Tracer


def roll_out(mixings: Sequence[Tensor]) -> Tensor:
    """Row 0 of `(I + M_L) ... (I + M_1)`, as a chain of vector products."""
    row = torch.zeros_like(mixings[0][:, 0])
    row[:, 0] = 1
    for mixing in reversed(mixings):
        row = row + (row[:, :, None] * mixing).sum(1)
    return row


def rollout(tracer: Tracer) -> Tensor:
    layers = tracer.trace(Plan(lambda attention: attention.weights().mean(1))).layers
    return layers[0].place.paint(roll_out([layer.kept for layer in layers])) / 2 ** len(layers)


METHOD = Method("rollout", rollout, False, by_class=False, poolings=CLASS_TOKEN, memory=1)
