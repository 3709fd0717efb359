"""`bicam.check`: run the real model without a map's red, without its blue, and without others."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain
from typing import TYPE_CHECKING, final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.errors import BicamError
from bicam.evaluation.belonging import check_same_images, check_same_model
from bicam.evaluation.deletion import count_of, ranks_of
from bicam.evaluation.maps import check_as_many
from bicam.evaluation.measures import Measures
from bicam.explanation import Explanation
from bicam.explanation.captions import rivals
from bicam.explanation.occluding import Occluder, Occlusion
from bicam.images import Batch, Extras, Images, list_images
from bicam.models import EMBEDDING, Model, Readout, Source, load

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHARE = 0.15
DRAWS = 3
"""Random shares to average over. With the whole image, red and blue, that is six passes."""


@final
@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """Each explained probability, value or cosine, `[images, classes]`, with cells taken away."""

    explanation: Explanation
    share: float
    seed: int
    before: Tensor
    without_red: Tensor
    without_blue: Tensor
    without_random: Tensor
    """The mean over three draws."""

    @property
    def beats_random(self) -> Tensor:
        """Whether the score fell without the red, and by more than without random cells."""
        return self.without_red < torch.minimum(self.before, self.without_random)

    @property
    def barely_moved(self) -> Tensor:
        """Whether taking the red away moved a probability by under 5%, or a cosine by under 1%.

        Both are shares of the score before. A value has units of its own, and is not judged.
        """
        readout = self.explanation.readout
        if readout.shows_values and readout.task != EMBEDDING:
            return torch.zeros_like(self.before, dtype=torch.bool)
        little = 0.01 if readout.task == EMBEDDING else 0.05
        return (self.without_red - self.before).abs() < little * self.before.abs()

    def doubt(self, image: int, index: int) -> str | None:
        """What the red did, if that was too little to confirm the map."""
        if not self.beats_random[image, index]:
            return "no more than random"
        return "nearly nothing" if self.barely_moved[image, index] else None

    def subject(self, image: int, index: int) -> str | None:
        """What the numbers are, where they are not those in the map's own panel."""
        if self.explanation.versus is None or self.explanation.readout.shows_values:
            return None
        own, other = rivals(self.explanation[image], index)
        return f'the probability of "{own}", with "{other}" as the only other choice'

    def verdict(self, image: int = 0, index: int = 0) -> str:
        """One map's check as a sentence."""
        before, red, blue, random = self.numbers(image, index)
        text = f"{before} becomes {red} without red, {blue} without blue, {random} without random"
        if subject := self.subject(image, index):
            text = f"{subject}: {text}"
        if doubt := self.doubt(image, index):
            text = f"{text}: red did {doubt}"
        return text

    def numbers(self, image: int, index: int) -> list[str]:
        each = self.before, self.without_red, self.without_blue, self.without_random
        digits = 4 if self.explanation.readout.shows_values else 3
        return [f"{scores[image, index]:.{digits}g}" for scores in each]

    def plot(self) -> Figure:
        """A row for each of the first 12 maps: the map, and the three images that were run."""
        from bicam.evaluation.check_figure import plot_checks

        return plot_checks([self])

    def _repr_png_(self) -> bytes:
        from bicam.drawing import encode

        return encode(self.plot(), "png")

    def __repr__(self) -> str:
        passed = self.beats_random & ~self.barely_moved
        if passed.numel() == 1:
            return f"Check({self.verdict()})"
        return f"Check(red mattered in {int(passed.sum())} of {passed.numel()} maps)"


def check(
    model: Source,
    images: Images,
    explanation: Explanation,
    *,
    share: float = SHARE,
    inputs: Extras | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Check:
    """Test each map on the model itself, by taking away its reddest, bluest and random cells.

        bicam.check(model, "safari.jpg", bicam.explain(model, "safari.jpg")).plot()

    Args:
        images: Those that were explained. For `compare`, the query and the match of each pair.
        share: How much of the map to take away. It becomes zero after normalisation.
        inputs: The other arguments of the model's `forward`, with one row per image.
        seed: Of the random cells.
    """
    if not isinstance(explanation, Explanation):
        raise BicamError(f"check takes the result of explain or compare, not {type(explanation)}")
    removed_cells(explanation.values[0, 0], share, seed)  # Refuses a bad share before any work.
    is_cosine = explanation.task == EMBEDDING
    loaded, entries = load(model, task=EMBEDDING if is_cosine else None), list_images(images)
    if is_cosine and not explanation.holds_pairs:
        raise BicamError("a comparison is checked in pairs: give both images' maps")
    check_as_many(explanation.values, len(entries))

    def outputs_of(batch: Batch) -> list[Tensor]:
        part = explanation[list(batch.numbers)]
        check_same_images(part, batch, loaded)
        occluder = Occluder(loaded, batch.inputs, "zero", batch_size)
        clean, readout, *_ = loaded.infer(occluder.inputs)
        if not is_cosine:
            check_same_model(part, loaded, clean, readout)
        return list(_outputs(occluder, part, clean, share, seed))

    found = loaded.each_batch(outputs_of, entries, inputs=inputs, batch_size=batch_size, small=True)
    outputs: Iterable[Tensor] = chain.from_iterable(found)
    if is_cosine:
        outputs = _cosines(outputs, explanation, loaded)
    scores = [_scores(explanation[image], own) for image, own in enumerate(outputs)]
    return Check(explanation, share, seed, *torch.cat(scores).unbind(2))


def check_batch(model: Model, batch: Batch, explanation: Explanation) -> list[Check]:
    """Each image's check, for a batch that has just been explained."""
    occluder = Occluder(model, batch.inputs, "zero", len(batch.items))
    checks = []
    for image, outputs in enumerate(_outputs(occluder, explanation, explanation.logits, SHARE, 0)):
        one = explanation[image]
        checks.append(Check(one, SHARE, 0, *_scores(one, outputs).unbind(2)))
    return checks


def removed_cells(values: Tensor, share: float, seed: int) -> Tensor:
    """`[red, blue and each random draw, rows, cols]` for one map."""
    cells = values.numel()
    count = count_of(share, cells)
    rank = ranks_of(values[None, None], seed)[0, 0]
    generator = torch.Generator().manual_seed(int(seed) + 1)  # Not the order that breaks ties.
    draws = [torch.randperm(cells, generator=generator).view_as(rank) for _ in range(DRAWS)]
    return torch.stack([cells - 1 - rank, rank, *draws]) < count


def _outputs(
    occluder: Occluder, explanation: Explanation, clean: Tensor, share: float, seed: int
) -> Iterator[Tensor]:
    """For each image, the model's output for its runs, `[runs, columns]`.

    The runs are: the whole image, without each map's red, without each map's blue, and without
    each random draw, which an image's maps share.
    """
    _, classes, *grid = explanation.values.shape
    sides = occluder.inputs.pixels.shape[2:]
    down, across = map(torch.from_numpy, explanation.geometry[0].cells(sides, grid))

    def occlusions() -> Iterator[Occlusion]:
        for image, maps in enumerate(explanation.values):
            cells = torch.stack([removed_cells(values, share, seed) for values in maps])
            red, blue, random = cells[:, 0], cells[:, 1], cells[0, 2:]
            for removed in torch.cat([red, blue, random]):
                yield Occlusion(image, ~removed[down][:, across])

    rows = chain.from_iterable(columns.cpu() for columns in occluder.columns(occlusions()))
    for whole, others in zip(
        clean.cpu(), batched(rows, 2 * classes + DRAWS, strict=True), strict=True
    ):
        yield torch.stack([whole, *others])


def _cosines(embeddings: Iterable[Tensor], pairs: Explanation, model: Model) -> Iterator[Tensor]:
    """Of each image's runs with the whole other image of its pair."""
    for number, (query, match) in enumerate(batched(embeddings, 2, strict=True)):
        for side, (own, other) in enumerate([(query, match), (match, query)]):
            cosines = F.cosine_similarity(own.double(), other[:1].double())[:, None]
            readout = Readout.of(1, EMBEDDING, None)
            check_same_model(pairs[2 * number + side], model, cosines[:1], readout)
            yield cosines


def _scores(one: Explanation, outputs: Tensor) -> Tensor:
    """From one image's runs, `[1, classes, 4]`: before, and without red, blue and random cells."""
    classes = one.classes.shape[1]
    measures = Measures(one.readout, one.classes, one.versus)

    def shown(columns: Tensor) -> Tensor:
        """For each map, from a row for each or from one for all."""
        found = measures.of(columns.expand(classes, -1), torch.arange(classes))
        return next(iter(found.values()))

    # In float64, as probabilities near 1 must stay apart.
    whole, red, blue, draws = outputs.double().split([1, classes, classes, DRAWS])
    random = torch.stack([shown(draw) for draw in draws]).mean(0)
    return torch.stack([shown(whole), shown(red), shown(blue), random], dim=1)[None]
