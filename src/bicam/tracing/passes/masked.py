"""A pass in which some patches are hidden from attention."""

from dataclasses import replace
from typing import final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.tracing.calls.attention import Attention
from bicam.tracing.passes.general import Pass
from bicam.tracing.passes.options import PassOptions
from bicam.tracing.structure import Site, Structure


@final
class MaskedPass(Pass):
    """No token attends to the patches that are not `shown`, `[images, patches]`."""

    def __init__(self, structure: Structure, shown: Tensor) -> None:
        super().__init__(structure, PassOptions())
        self.shown = F.pad(shown, (0, 1), value=True)  # For the tokens that have no place.

    def attend_at(self, site: Site, attention: Attention) -> Tensor:
        """`O = softmax(S + log(shown)) V`"""
        mask = _added(self.shown[:, site.keys.cells][:, None, None]).to(attention.value.dtype)
        if attention.given_scores is not None:
            return (attention.given_scores + mask).softmax(-1) @ attention.value
        if attention.bias is not None:
            mask = mask + _added(attention.bias).to(mask.dtype)
        return replace(attention, bias=mask).output()


def _added(mask: Tensor) -> Tensor:
    """What a mask adds to the scores. A boolean one says which keys are seen."""
    return torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
