"""Faithfulness: remove the least (LIF) or most (MIF) important patches first."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from bicam.errors import BicamError, check_choice, check_count
from bicam.evaluation.maps import Maps, values_of
from bicam.explanation import Explanation, Question
from bicam.images import Images, batches, chunks, list_images
from bicam.models import MULTI_LABEL, Model, Source, load, probabilities

FILLS = ("zero", "black", "blur")
MEASURES = ("probability", "accuracy", "logit")


@final
@dataclass(frozen=True)
class Faithfulness:
    """`lif` and `mif` hold, per measure, the curves `[images, classes, steps + 1]`."""

    fractions: Tensor
    lif: dict[str, Tensor]
    mif: dict[str, Tensor]

    def areas(self, measure: str = "probability") -> tuple[Tensor, Tensor]:
        """The areas under LIF and under MIF, each `[images, classes]`."""
        check_choice("measure", measure, MEASURES)
        lif, mif = (torch.trapezoid(c[measure], self.fractions) for c in (self.lif, self.mif))
        return lif, mif

    def score(self, measure: str = "probability") -> Tensor:
        lif, mif = self.areas(measure)
        return lif - mif


def faithfulness(
    model: Source,
    images: Images,
    maps: Maps,
    *,
    target: Any = None,
    steps: int | None = None,
    fill: str = "zero",
    seed: int = 0,
) -> Faithfulness:
    """Follow each class's probability, accuracy and logit while its map's cells are removed.

    Args:
        maps: An `Explanation`, or maps on any grid over the model's input, pixels included.
        target: For a tensor of maps, one class or one per image; by default the predicted one.
        steps: How many equal shares to remove in turn; by default one cell at a time.
        fill: "zero" (after normalisation), "black", or "blur" (a heavily blurred copy).
        seed: Breaks ties.
    """
    check_choice("fill", fill, FILLS)
    loaded, sources, values = load(model), list_images(images), values_of(maps)
    explained = isinstance(maps, Explanation)
    if len(values) != len(sources):
        raise BicamError(f"there are maps for {len(values)} images, but {len(sources)} images")
    if values.shape[1] > 1 and (target is not None or not explained):
        raise BicamError("give one map per image, or an Explanation, which knows its classes")
    if steps is not None:
        check_count("steps", steps, least=2)
    cells = values[0, 0].numel()
    counts = torch.linspace(0, cells, min(steps or cells, cells) + 1).round()
    question = Question.of(len(sources), target, None, None, None)
    extent = maps.geometry[0].extent if isinstance(maps, Explanation) else (1.0, 1.0)

    found, done = [], 0
    for batch in batches(sources, loaded.require_preprocess, loaded.batch_size, small=False):
        part = slice(done, done := done + len(batch.items))
        inputs = batch.inputs.to(loaded.device)
        clean = loaded.predict(inputs)
        if isinstance(maps, Explanation) and target is None:
            classes = maps.classes[part].to(clean.device)
        else:
            classes, _ = question[part].choose(clean, loaded.class_names(clean.shape[1]))
        ranks = _ranks(values[part], seed).to(inputs.device)
        found.append(_curves(loaded, inputs, clean, classes, ranks, counts, fill, extent).cpu())
    lif, mif = (dict(zip(MEASURES, c.unbind(-1), strict=True)) for c in torch.cat(found).unbind(2))
    return Faithfulness(counts / cells, lif, mif)


def _ranks(values: Tensor, seed: int) -> Tensor:
    """0 for the least important cell. Ties go by one shuffle, the same in any batch."""
    shuffle = torch.randperm(values[0, 0].numel(), generator=torch.Generator().manual_seed(seed))
    order = shuffle[values.flatten(2)[..., shuffle].argsort(stable=True)]
    return order.argsort().view(values.shape)


def _blurred(inputs: Tensor) -> Tensor:
    """A Gaussian blur whose deviation is a twentieth of the side."""

    def kernel(side: int) -> Tensor:
        at = torch.arange(side, device=inputs.device) / (side / 20)
        return (-((at[:, None] - at) ** 2) / 2).softmax(1)

    return kernel(inputs.shape[2]) @ inputs.float() @ kernel(inputs.shape[3]).T


def _measure(logits: Tensor, classes: Tensor, task: str) -> Tensor:
    logit = logits.gather(1, classes)
    right = logit > 0 if task == MULTI_LABEL else classes == logits.argmax(1, keepdim=True)
    return torch.stack([probabilities(logits, task).gather(1, classes), right, logit], dim=-1)


def _curves(
    model: Model,
    inputs: Tensor,
    clean: Tensor,
    classes: Tensor,
    ranks: Tensor,
    counts: Tensor,
    fill: str,
    extent: tuple[float, float],
) -> Tensor:
    """`[images, classes, LIF and MIF, steps + 1, measures]`. The two ends are computed once."""
    if fill == "blur":
        blank = _blurred(inputs).to(inputs.dtype)
    else:
        blank = torch.zeros_like(inputs[:1])
        blank = model.require_preprocess().normalise(blank) if fill == "black" else blank
    empty = model.predict(blank).expand_as(clean)
    blank, cells = blank.expand_as(inputs), int(counts[-1])
    down, across = (
        ((torch.arange(side, device=ranks.device) + 0.5) * n / (side * span))
        .long()
        .clamp(max=n - 1)
        for side, n, span in zip(inputs.shape[2:], ranks.shape[2:], extent, strict=True)
    )

    def partly_removed() -> Iterator[tuple[Tensor, Tensor]]:
        for image in range(len(inputs)):
            for index in range(classes.shape[1]):
                rank = ranks[image, index][down][:, across]
                for order in (rank, cells - 1 - rank):
                    for count in counts[1:-1].tolist():
                        yield (
                            torch.where(order < count, blank[image], inputs[image]),
                            classes[image, index],
                        )

    measured = []
    for chunk in chunks(partly_removed(), model.batch_size(inputs[0])):
        removed, wanted = map(torch.stack, zip(*chunk, strict=True))
        measured.append(_measure(model.predict(removed), wanted[:, None], model.task))
    middle = torch.cat(measured).view(*classes.shape, 2, -1, len(MEASURES))
    first, last = (
        _measure(logits, classes, model.task)[:, :, None, None].expand(-1, -1, 2, -1, -1)
        for logits in (clean, empty)
    )
    return torch.cat([first, middle, last], dim=3)
