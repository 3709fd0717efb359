"""Faithfulness: remove the least (LIF) or most (MIF) important patches first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast, final

import torch
from torch import Tensor

from bicam.errors import BicamError, check_choice, check_count, check_share
from bicam.evaluation.belonging import check_same_images, check_same_model
from bicam.evaluation.maps import Maps, check_as_many, values_of
from bicam.evaluation.measures import Measures
from bicam.explanation import Explanation, Question
from bicam.explanation.occluding import FILLS, Occluder, Occlusion
from bicam.images import Batch, Extras, Geometry, Images, list_images
from bicam.models import Source, load

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ORDERS = {
    "mif": "Most important first (lower is better)",
    "lif": "Least important first (higher is better)",
}
Curves = dict[str, Tensor]


@final
@dataclass(frozen=True)
class Faithfulness:
    """`lif` and `mif` hold, per measure, the curves `[images, classes, steps + 1]`.

    The first measure is the default: the probability, or else the value.
    """

    fractions: Tensor
    lif: Curves
    mif: Curves

    def _measure(self, measure: str | None) -> str:
        measure = measure or next(iter(self.lif))
        check_choice("measure", measure, self.lif)
        return measure

    def areas(self, measure: str | None = None) -> tuple[Tensor, Tensor]:
        """The areas under LIF and under MIF, each `[images, classes]`."""
        measure = self._measure(measure)
        lif, mif = (torch.trapezoid(c[measure], self.fractions) for c in (self.lif, self.mif))
        return lif, mif

    def score(self, measure: str | None = None) -> Tensor:
        lif, mif = self.areas(measure)
        return lif - mif

    def plot(self, measure: str | None = None) -> Figure:
        """The two curves, averaged over the images and classes. A faithful map keeps them apart."""
        from bicam.drawing import Chart, draw_curves

        measure = self._measure(measure)
        lines = {
            name: (self.fractions.numpy(), curves[measure].mean((0, 1)).numpy())
            for name, curves in (("reddest removed first", self.mif), ("bluest first", self.lif))
        }
        scores = self.score(measure)
        title = f"Area between: {scores.mean():.3g}"
        title += f" (mean of {scores.numel()} maps)" if scores.numel() > 1 else ""
        return draw_curves([Chart(title, "share removed", measure, lines)])


def faithfulness(
    model: Source,
    images: Images,
    maps: Maps,
    *,
    target: Any = None,
    inputs: Extras | None = None,
    steps: int | Sequence[float] | None = None,
    fill: str = "zero",
    seed: int = 0,
    batch_size: int | None = None,
) -> Faithfulness:
    """Follow each explained score while its map's cells are removed.

    With `versus`, the logit is the difference of the two, and the probability that of the first
    class among the two.

    Args:
        maps: This model's `Explanation` of these images, or a tensor of maps on any grid over the
            model's input, such as the `values` of another model's.
        target: For a tensor of maps, one class or one per image; by default the predicted one.
        inputs: The other arguments of the model's `forward`, with one row per image.
        steps: How many equal shares to remove in turn, or the shares at which to measure. By
            default one cell is removed at a time.
        fill: "zero" (after normalisation), "black", or "blur" (a heavily blurred copy).
        seed: Breaks ties.
        batch_size: Images per pass.
    """
    check_choice("fill", fill, FILLS)
    loaded, entries, values = load(model), list_images(images), values_of(maps)
    explanation = maps if isinstance(maps, Explanation) else None
    check_as_many(values, len(entries))
    if values.shape[1] > 1 and (target is not None or not explanation):
        raise BicamError("give one map per image, or an Explanation, which knows its classes")
    cells = values[0, 0].numel()
    counts = _counts(steps, cells)
    question = Question.of(len(entries), target, None, None, None)

    def curves_of(batch: Batch) -> Curves:
        part = slice(batch.numbers[0], batch.numbers[-1] + 1)
        occluder = Occluder(loaded, batch.inputs, fill, batch_size)
        clean, readout, *_ = loaded.infer(occluder.inputs)
        if explanation:
            check_same_images(explanation[part], batch, loaded)
            check_same_model(explanation[part], loaded, clean, readout)
        if explanation and target is None:
            classes = explanation.classes[part].to(clean.device)
        else:
            classes, _ = question.about(batch.numbers).choose(clean, readout)
        if classes.shape[1] != values.shape[1]:
            raise BicamError("the model has several values: give the target that the maps are of")
        versus = None if not explanation or explanation.versus is None else explanation.versus[part]
        geometry = explanation.geometry[part.start] if explanation else Geometry.whole(1, 1)
        measures = Measures(readout, classes, versus)
        return _curves(occluder, measures, clean, ranks_of(values[part], seed), counts, geometry)

    small = explanation is not None
    found = list(
        loaded.each_batch(curves_of, entries, inputs=inputs, batch_size=batch_size, small=small)
    )
    both = {name: torch.cat([curves[name] for curves in found]) for name in found[0]}
    lif, mif = ({name: curves[:, :, order] for name, curves in both.items()} for order in (0, 1))
    return Faithfulness(counts / cells, lif, mif)


def _counts(steps: int | Sequence[float] | None, cells: int) -> Tensor:
    """How many cells are gone at each point of a curve, from none to all."""
    if isinstance(steps, list | tuple):
        return torch.tensor([0.0, *sorted(count_of(share, cells) for share in steps), cells])
    if steps is not None:
        check_count("steps", steps, least=2)
    return torch.linspace(0, cells, min(cast(int, steps or cells), cells) + 1).round()


def count_of(share: float, cells: int) -> int:
    check_share("share", share)
    if not 0 < (count := round(share * cells)) < cells:
        raise BicamError(f"a share of {share} takes {count} of the map's {cells} cells")
    return count


def ranks_of(values: Tensor, seed: int) -> Tensor:
    """0 for the least important cell. Ties go by one shuffle, the same in any batch."""
    shuffle = torch.randperm(
        values[0, 0].numel(), generator=torch.Generator().manual_seed(int(seed))
    )
    order = shuffle[values.flatten(2)[..., shuffle].argsort(stable=True)]
    return order.argsort().view(values.shape)


def _curves(
    occluder: Occluder,
    measures: Measures,
    clean: Tensor,
    ranks: Tensor,
    counts: Tensor,
    geometry: Geometry,
) -> Curves:
    """`[images, classes, LIF and MIF, steps + 1]` per measure. The two ends are computed once."""
    images, classes, *grid = ranks.shape
    down, across = map(torch.from_numpy, geometry.cells(occluder.inputs.pixels.shape[2:], grid))
    steps, cells = counts[1:-1].tolist(), int(counts[-1])

    def occlusions() -> Iterator[Occlusion]:
        for number, rank in enumerate(ranks.flatten(0, 1)):
            rank = rank[down][:, across].to(clean.device)
            for order in (rank, cells - 1 - rank):
                for count in steps:
                    yield Occlusion(number // classes, order >= count)

    every_map = torch.arange(images * classes)
    first, last = (
        measures.of(columns.repeat_interleave(classes, 0), every_map)
        for columns in (clean, occluder.with_nothing())
    )
    middle, map_of_row = [], every_map.repeat_interleave(2 * len(steps))
    for columns in occluder.columns(occlusions()):
        middle.append(measures.of(columns, map_of_row[: len(columns)]))
        map_of_row = map_of_row[len(columns) :]

    def joined(name: str) -> Tensor:
        inner = torch.cat([torch.empty(0), *(part[name] for part in middle)])
        start, end = (
            c[name].view(images, classes, 1, 1).expand(-1, -1, 2, 1) for c in (first, last)
        )
        return torch.cat([start, inner.view(images, classes, 2, len(steps)), end], dim=3)

    return {name: joined(name) for name in first}
