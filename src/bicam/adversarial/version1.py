"""The features of detectors in format 1, which have no seed. Saved ones keep their scores.

They measure how far the signed evidence and the logits move between the image and two fixed views.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.adversarial.instability import logit_distance
from bicam.explanation import Question, traced
from bicam.images import Inputs
from bicam.methods.bicam import tempered, terms
from bicam.models import Model
from bicam.tracing import Pooling, Rules, Tracer

# Saved detectors were fitted with these, so they stay as they are whatever `bicam+` does.
TEMPERATURE, RIVALS, WINDOW = 2.0, 0.7, 2 / 3
RULES = Rules(norms=True, gates=True, lengths=False)


def views(inputs: Tensor) -> list[Tensor]:
    """The input moved by 3 pixels in 224, and zoomed in by a sixteenth."""
    height, width = inputs.shape[2:]
    down, across = (max(1, round(side * 3 / 224)) for side in (height, width))
    top, left = (max(1, round(side / 32)) for side in (height, width))
    return [
        F.pad(inputs, (across, -across, down, -down), mode="replicate"),
        F.interpolate(inputs[..., top:-top, left:-left], (height, width), mode="bilinear"),
    ]


def evidence_by_head(tracer: Tracer) -> Tensor:
    """The patches' total evidence for the first class in each head, `[images, layers x heads]`."""
    # The output counts as the model returns it: a final softmax is not looked through.
    tracer.structure = replace(tracer.structure, unsquashed=False)
    rows = tracer.structure.rows
    result = tracer.run_cut(tempered(rows, TEMPERATURE), tracer.structure.last_share(WINDOW), RULES)

    def read(gradients: Sequence[Tensor]) -> Tensor:
        totals = []
        for layer, gradient in zip(result.layers, gradients, strict=True):
            each = terms(layer, gradient, rows)
            if layer.site.windows == 1 and tracer.structure.pooling is not Pooling.MIXED:
                each = each[..., layer.site.keys.placed]
            totals.append(each.sum((2, 3)).unflatten(0, (len(result.logits), -1)).sum(1))
        return torch.cat(totals, dim=1)

    return result.maps(tracer.scores(result.logits, RIVALS), read)[:, 0]


def instability(model: Model, inputs: Inputs) -> Tensor:
    """`[images, 4]`: for each view, the change in the heads' evidence and in the logits."""
    evidence, original = traced(model, inputs, Question(), evidence_by_head)
    same_class = Question(target=original.classes[:, 0].tolist())
    found = []
    for view in views(inputs.pixels):
        moved, tracer = traced(model, inputs.showing(view), same_class, evidence_by_head)
        found.append(
            (1 - torch.cosine_similarity(evidence, moved, eps=1e-20)).clamp(min=1e-6).log()
        )
        found.append(logit_distance(original.logits, tracer.logits, tracer.structure.readout.task))
    return torch.stack(found, dim=1).cpu()
