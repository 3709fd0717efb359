"""How far a prediction moves when the patch grid moves.

An attack is fitted to one placement of the patches, and what a photo shows is not. A strong
attack leaves the logits far from those of the views. A minimal one only just crosses the boundary
between two classes, so the views cross back.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bicam.adversarial.attacks import margin
from bicam.adversarial.views import View
from bicam.errors import NotFiniteError
from bicam.images import Inputs
from bicam.models import SINGLE_LABEL, Model

_MASKED = -1000.0


def _unmasked(logits: Tensor) -> Tensor:
    """Classes that a model masks take the lowest real logit, or they would swamp the distance."""
    lowest = logits.masked_fill(logits < _MASKED, torch.inf).amin(1, keepdim=True)
    return logits.maximum(lowest)


def own_and_viewed(logits: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """From the image's logits and then each view's: the image's, and the views' mean."""
    own, *others = map(_unmasked, logits)
    return own, torch.stack(others).mean(0)


def logit_distance(a: Tensor, b: Tensor, task: str) -> Tensor:
    """The log of the squared distance, relative to the logits' size."""
    if task == SINGLE_LABEL:
        a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
    size = a.square().sum(1) + b.square().sum(1)
    return ((a - b).square().sum(1) / size.clamp(min=1e-20) + 1e-8).log()


def overturning(own: Tensor, viewed: Tensor) -> Tensor:
    """How far, in the views, the best other class leads the image's own top class."""
    top = torch.zeros_like(own, dtype=torch.bool).scatter(1, own.argmax(1, keepdim=True), True)
    return -margin(viewed, top)


def instability(model: Model, inputs: Inputs, views: Sequence[View]) -> Tensor:
    """`[images, 2]`: the distance to the views' mean logits, and the overturning."""
    pixels = inputs.pixels.to(model.device)
    if not pixels.isfinite().all():
        raise NotFiniteError("the input holds NaN or infinity")
    readings = [model.infer(inputs.showing(x)) for x in (pixels, *(v.of(pixels) for v in views))]
    own, viewed = own_and_viewed(reading.columns for reading in readings)
    if not (own.isfinite().all() and viewed.isfinite().all()):
        raise NotFiniteError(f"the output of {model.name} holds NaN or infinity")
    features = logit_distance(own, viewed, readings[0].readout.task), overturning(own, viewed)
    return torch.stack(features, dim=1).cpu()
