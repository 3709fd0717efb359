"""From the features of harmless images to a score and its threshold."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bicam.errors import BicamError

HANDICAPS = (0.75, 0.0)
"""What is taken off the distance and the overturning, in their deviations on clean images.

Strong attacks raise the distance by far more than this. Lowering it leaves more of the allowed
false alarms to the overturning, which minimal attacks raise only a little.
"""
CONFIDENCE = 0.85
"""That the true false-alarm rate is at most the stated one."""


class Scale(NamedTuple):
    """The features' means and deviations on clean images, and what centres their scores."""

    mean: Tensor
    std: Tensor
    offset: float = 0.0

    @classmethod
    def of(cls, clean: Tensor) -> Scale:
        if (clean.std(0) < 1e-3).all():
            raise BicamError(
                "the calibration images are all alike to the model: give varied ones, and check "
                "that its output depends on the image"
            )
        scale = cls(clean.mean(0), clean.std(0).clamp(min=1e-3))
        return scale._replace(offset=float(scale.score(clean).mean()))

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std

    def score(self, features: Tensor) -> Tensor:
        """Either feature alone can raise it."""
        return (self.standardised(features) - torch.tensor(HANDICAPS)).amax(-1) - self.offset


def fewest_images(false_alarm_rate: float) -> int:
    """With these, even the highest score is too low with a chance of `exp(-2)`, or 0.135."""
    return max(20, math.ceil(2 / false_alarm_rate))


def threshold_of(scores: Tensor, false_alarm_rate: float) -> float:
    """The lowest that holds the rate, with `CONFIDENCE`, for each column of `[images, kinds]`.

    The k-th highest of n scores is too low only if fewer than k lie above the true quantile,
    and their number is binomial.
    """
    from scipy.stats import binom

    k = int(binom.ppf(1 - CONFIDENCE, len(scores), false_alarm_rate))
    return float(scores.topk(k, dim=0).values[-1].max())
