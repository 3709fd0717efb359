"""`bicam.check`: run the real model without a map's red, without its blue, and without others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.errors import BicamError
from bicam.evaluation.deletion import Scorer, count_of, ranks_of
from bicam.evaluation.maps import check_as_many, check_same_images, check_same_outputs
from bicam.explanation import Explanation
from bicam.explanation.occluding import Occluder, Occlusion
from bicam.images import Batch, Extras, Images, list_images
from bicam.models import EMBEDDING, Model, Source, load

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

    def verdict(self, image: int = 0, index: int = 0) -> str:
        """One map's check as a sentence."""
        before, red, blue, random = self.numbers(image, index)
        text = f"{before} becomes {red} without red, {blue} without blue, {random} without random"
        return text if self.beats_random[image, index] else f"{text}: red did no more than random"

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
        passed = self.beats_random
        if passed.numel() == 1:
            return f"Check({self.verdict()})"
        return f"Check(red did more than random in {int(passed.sum())} of {passed.numel()} maps)"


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
    if is_cosine and len(explanation) % 2:
        raise BicamError("a comparison is checked in pairs: give both images' maps")
    check_as_many(explanation.values, len(entries))
    photos = [entry.image for entry in entries]
    clean = loaded.predict(photos, inputs=inputs, batch_size=batch_size)
    if not is_cosine:
        check_same_outputs(explanation, loaded, clean)

    def scores_of(batch: Batch) -> Tensor:
        part = slice(batch.numbers[0], batch.numbers[-1] + 1)
        check_same_images(explanation[part], batch, loaded, clean[part])
        partners = clean[[number ^ 1 for number in batch.numbers]] if is_cosine else None
        occluder = Occluder(loaded, batch.inputs, "zero", batch_size)
        return _scores(occluder, explanation[part], clean[part], partners, share, seed)

    found = loaded.each_batch(scores_of, entries, inputs=inputs, batch_size=batch_size, small=True)
    return Check(explanation, share, seed, *torch.cat(list(found)).unbind(2))


def check_batch(model: Model, batch: Batch, explanation: Explanation) -> list[Check]:
    """Each image's check, for a batch that has just been explained."""
    occluder = Occluder(model, batch.inputs, "zero", len(batch.items))
    scores = _scores(occluder, explanation, explanation.logits, None, SHARE, 0)
    return [
        Check(explanation[at], SHARE, 0, *each[None].unbind(2)) for at, each in enumerate(scores)
    ]


def removed_cells(values: Tensor, share: float, seed: int) -> Tensor:
    """`[red, blue and each random draw, rows, cols]` for one map."""
    cells = values.numel()
    count = count_of(share, cells)
    rank = ranks_of(values[None, None], seed)[0, 0]
    generator = torch.Generator().manual_seed(seed + 1)  # Not the order that breaks ties.
    draws = [torch.randperm(cells, generator=generator).view_as(rank) for _ in range(DRAWS)]
    return torch.stack([cells - 1 - rank, rank, *draws]) < count


def _scores(
    occluder: Occluder,
    explanation: Explanation,
    clean: Tensor,
    partners: Tensor | None,
    share: float,
    seed: int,
) -> Tensor:
    """`[images, classes, 4]`: before, and without red, blue and random cells."""
    images, classes, *grid = explanation.values.shape
    sides = occluder.inputs.pixels.shape[2:]
    down, across = map(torch.from_numpy, explanation.geometry[0].cells(sides, grid))

    def occlusions() -> Iterator[Occlusion]:
        for image, maps in enumerate(explanation.values):
            own = [removed_cells(values, share, seed) for values in maps]
            # An image's classes share its random draws.
            for removed in [*(each[0] for each in own), *(each[1] for each in own), *own[0][2:]]:
                yield Occlusion(image, ~removed[down][:, across])

    scorer = Scorer(explanation.readout, explanation.classes, explanation.versus)

    def shown(columns: Tensor, image: int, maps: Sequence[int]) -> Tensor:
        """For these of one image's maps, from a row for each or one for all."""
        columns = columns.cpu().double()  # Probabilities near 1 must stay apart.
        if partners is not None:
            columns = F.cosine_similarity(columns, partners[[image]].cpu().double())[:, None]
        found = scorer(columns.expand(len(maps), -1), image * classes + torch.tensor(maps))
        return next(iter(found.values()))

    rows = (row for columns in occluder.columns(occlusions()) for row in columns.split(1))
    every, found = range(classes), []
    for image in range(images):
        red, blue = (torch.cat([shown(next(rows), image, [at]) for at in every]) for _ in range(2))
        random = torch.stack([shown(next(rows), image, every) for _ in range(DRAWS)]).mean(0)
        found.append(torch.stack([shown(clean[[image]], image, every), red, blue, random], 1))
    return torch.stack(found)
