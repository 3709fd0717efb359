"""Training a classifier: a new head on frozen features, the whole model, or TS-CAM."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bicam.batching import in_batches
from bicam.images import Inputs
from bicam.models import Model
from bicam.models.embedding import head_inputs
from bicam.statistics import average_precision
from bicam.training.data import Photos
from bicam.training.loop import Trainer

HEAD_EPOCHS, HEAD_RATE = 50, 1e-3


def class_loss(logits: Tensor, truth: Tensor, multi_label: bool) -> Tensor:
    if multi_label:
        return (
            F.binary_cross_entropy_with_logits(logits.float(), truth, reduction="none")
            .sum(1)
            .mean()
        )
    return F.cross_entropy(logits.float(), truth)


def fit_head(
    trainer: Trainer, model: Model, photos: Photos, heads: list[nn.Linear], epochs: int, rate: float
) -> None:
    """The backbone runs once per photo. The head is fitted on standardised features."""
    features: list[Tensor] = []
    truths = []

    def features_of(images: list[Tensor]) -> Tensor:
        return head_inputs(heads, lambda: model.infer(Inputs(torch.stack(images)))).float()

    with trainer.autocast():
        for inputs, truth in photos.in_order(trainer.batch_size):
            features += in_batches(features_of, inputs, lambda _: trainer.batch_size)
            truths.append(truth)
            trainer.progress(len(truths), math.ceil(len(photos) / trainer.batch_size), "features")
    x, y = torch.cat(features), torch.cat(truths)
    mean, scale = x.mean(0), x.var(0, correction=0).mean().sqrt().clamp(min=1e-12)
    x = (x - mean) / scale

    probe = nn.Linear(x.shape[1], y.shape[1], device=x.device)
    nn.init.zeros_(probe.weight)
    nn.init.zeros_(probe.bias)
    if photos.multi_label:  # Each class starts at how common it is.
        probe.bias.data = ((y.sum(0) + 0.5) / (len(y) + 1)).logit()

    def batches(order: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        return ((x[indices], y[indices]) for indices in order)

    def loss(batch: tuple[Tensor, Tensor]) -> Tensor:
        return class_loss(probe(batch[0]), batch[1], photos.multi_label)

    trainer.fit("head", [(probe, rate)], len(x), batches, loss, epochs)
    weight = probe.weight / scale
    # The model averages its heads, so each takes its part of the weight times their number.
    for head, part in zip(heads, weight.split([h.in_features for h in heads], dim=1), strict=True):
        head.weight.data = (part * len(heads)).contiguous()
        head.bias.data = probe.bias - weight @ mean


def fit_whole(
    trainer: Trainer,
    model: Model,
    photos: Photos,
    groups: list[tuple[nn.Module, float]],
    epochs: int,
) -> None:
    def loss(batch: tuple[Tensor, Tensor]) -> Tensor:
        return class_loss(model(batch[0]), batch[1], photos.multi_label)

    trainer.fit("model", groups, len(photos), photos.batches, loss, epochs)


def held_out_score(trainer: Trainer, model: Model, photos: Photos) -> dict[str, float]:
    with trainer.autocast():
        pairs = [
            (model.predict(x, batch_size=len(x)).cpu(), y.cpu())
            for x, y in photos.in_order(trainer.batch_size)
        ]
    logits, truth = map(torch.cat, zip(*pairs, strict=True))
    if not photos.multi_label:
        return {"accuracy": float((logits.argmax(1) == truth.argmax(1)).double().mean())}
    counted = torch.ones_like(truth, dtype=torch.bool)
    for row, sample in zip(counted, photos.samples, strict=True):
        row[list(sample.difficult)] = False  # As in VOC's devkit: neither a hit nor a false alarm.
    each = [
        average_precision(z[kept].numpy(), y[kept].numpy())
        for z, y, kept in zip(logits.T, truth.T, counted.T, strict=True)
        if y.any()
    ]
    return {"mAP": sum(each) / max(len(each), 1)}
