"""Which classes the model gives a photo, and by what margin."""

from typing import NamedTuple

import torch
from torch import Tensor

from bicam.models import SINGLE_LABEL, Readout

MOST_CLASSES = 3
"""Of one photo, where classes do not exclude each other."""


class Verdicts(NamedTuple):
    """Which classes the model says are in a photo."""

    readout: Readout
    has_prompts: bool

    def margins(self, columns: Tensor) -> Tensor:
        """`[..., classes]`, above zero for those. The best prompt is one, however low it scores."""
        best = columns.topk(2).values
        lead = columns - torch.where(columns == best[..., :1], best[..., 1:], best[..., :1])
        if self.readout.task == SINGLE_LABEL:
            return lead
        return torch.maximum(columns, lead) if self.has_prompts else columns

    @property
    def most(self) -> int:
        return 1 if self.readout.task == SINGLE_LABEL else MOST_CLASSES
