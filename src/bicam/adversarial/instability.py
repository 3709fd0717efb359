"""How far a prediction's signed evidence moves when the patch grid moves.

An attack is fitted to one placement of the patches, and what a photo shows is not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.explanation import Question, traced
from bicam.methods.bicam_plus import evidence_by_head
from bicam.models import MULTI_LABEL, Model


def views(inputs: Tensor) -> list[Tensor]:
    """The input moved by 3 pixels in 224, and zoomed in by a sixteenth."""
    height, width = inputs.shape[2:]
    down, across = (max(1, round(side * 3 / 224)) for side in (height, width))
    top, left = (max(1, round(side / 32)) for side in (height, width))
    return [
        F.pad(inputs, (across, -across, down, -down), mode="replicate"),
        F.interpolate(inputs[..., top:-top, left:-left], (height, width), mode="bilinear"),
    ]


def logit_distance(a: Tensor, b: Tensor, task: str) -> Tensor:
    """The log of the squared distance, relative to the logits' size."""
    if task != MULTI_LABEL:
        a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
    size = a.square().sum(1) + b.square().sum(1)
    return ((a - b).square().sum(1) / size.clamp(min=1e-20) + 1e-8).log()


def instability(model: Model, inputs: Tensor) -> Tensor:
    """`[images, 4]`: for each view, the change in the heads' evidence and in the logits."""
    evidence, original = traced(model, inputs, Question(), evidence_by_head)
    same_class = Question(target=original.classes[:, 0].tolist())
    found = []
    for view in views(inputs):
        moved, tracer = traced(model, view, same_class, evidence_by_head)
        found.append(
            (1 - torch.cosine_similarity(evidence, moved, eps=1e-20)).clamp(min=1e-6).log()
        )
        found.append(logit_distance(original.logits, tracer.logits, model.task))
    return torch.stack(found, dim=1).cpu()
