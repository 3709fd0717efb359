"""A pass in which some patches are hidden from attention."""

from dataclasses import replace
from typing import final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.tracing.attention import Attention
from bicam.tracing.passes import Pass, Plan
from bicam.tracing.structure import Site, Structure


@final
class Hiding(Pass):
    """No token attends to the patches that are not `shown`, `[images, patches]`."""

    def __init__(self, structure: Structure, shown: Tensor) -> None:
        super().__init__(structure, Plan())
        self.shown = F.pad(shown, (0, 1), value=True)  # For the tokens that have no place.

    def trace(self, site: Site, attention: Attention) -> Tensor:
        shown = self.shown[:, site.keys.cells][:, None, None]
        mask = torch.where(shown, 0.0, -torch.inf).to(attention.value.dtype)
        if attention.given_scores is not None:
            return (attention.given_scores + mask).softmax(-1) @ attention.value
        return replace(
            attention, bias=mask if attention.bias is None else mask + attention.bias
        ).output()
