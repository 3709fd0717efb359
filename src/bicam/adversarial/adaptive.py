"""An attack that knows how the detector works, but not its seed."""

from itertools import count

from torch import Tensor

from bicam.adversarial.attacks import Classifier, descend, log_odds
from bicam.adversarial.instability import logit_distance, own_and_viewed
from bicam.adversarial.views import draw_views

WRONG_ENOUGH = -8.0
"""The true class's log-odds, below which only the agreement counts."""


def adaptive(
    classify: Classifier, clean: Tensor, truth: Tensor, budget: int, steps: int, task: str
) -> Tensor:
    """Be wrong in the image and in its views, and make their logits agree.

    Each step draws new views, so the attack is fitted to all that a detector might have.
    """
    draws = count()

    def loss(pixels: Tensor) -> Tensor:
        views = draw_views(f"attacker {next(draws)}")
        own, viewed = own_and_viewed(map(classify, (pixels, *(v.of(pixels) for v in views))))
        rightness = sum(log_odds(z, truth).clamp(min=WRONG_ENOUGH) for z in (own, viewed))
        return rightness + logit_distance(own, viewed, task)

    stride = 2.5 * budget / steps
    return descend(loss, clean, clean, budget=budget, steps=steps, stride=stride)
