"""Testing a pattern with the real model, as a job for the runner."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from random import Random
from typing import Any, NamedTuple, final

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.auditing.gathering import Gathering
from bicam.auditing.masks import Corners, as_pixels, corners, packed, with_rim
from bicam.auditing.patterns import Look
from bicam.auditing.tokens import Space, tokens_of
from bicam.batching import in_batches
from bicam.errors import NotFiniteError
from bicam.explanation.occluding import Occluder, Occlusion
from bicam.images import Batch, Prepared, prepare
from bicam.models import Model
from bicam.runs import PROVENANCE, Job
from bicam.tracing import Grid

VERSION = 2
"""Of the columns, and of the recipe that fills them."""
REMOVALS, PASTINGS = ("removed", "removed_control"), ("pasted", "pasted_control")
MARGINS = (*REMOVALS, *PASTINGS)
RESULTS = (*MARGINS, "boxes", "masks", "overlaps")
_PLACES = 8
"""A control takes the best of so many random places."""


class TrialPlan(NamedTuple):
    """One pattern, and the photos to test it with by their positions in the source."""

    target: int
    look: Look
    stronger: list[Look]
    """The class's stronger patterns. Their cells are never removed, pasted or cropped."""
    controls: int
    """How many of the hosts also get a random crop."""
    donors: list[int]
    """They have the pattern. It is removed from them, and cut out of them."""
    lenders: list[int]
    """It is only cut out of these, as an earlier trial has removed it."""
    hosts: list[int]
    """They are of other classes, and it is pasted into them."""
    bystanders: list[int]
    """They lack the pattern, and give the random crops."""


class _Cutout(NamedTuple):
    pixels: Tensor
    mask: Tensor
    """`[H, W]`."""
    box: Corners
    """Of its best piece, in the photo."""
    claimed: Tensor
    """`[H, W]`, true where the stronger patterns are."""
    overlaps: list[float]
    """For each of those, the share of this pattern's cells that it has too."""

    def over(self, host: Tensor) -> Tensor:
        """In the place that it had, since a model may have learnt the place too."""
        pixels, mask = _fitted(self.pixels, host), _fitted(self.mask[None].float(), host) > 0.5
        return torch.where(mask.to(host.device), pixels.to(host), host)


@final
@dataclass
class Testing(Job):
    """Each experiment gives the class's margin, which is above zero if the model calls it."""

    scan: Gathering
    space: Space

    batch_size = 1
    schema = pa.schema(
        {
            "key": pa.string(),
            **dict.fromkeys(MARGINS, pa.list_(pa.float32())),
            "boxes": pa.list_(pa.list_(pa.int32())),
            "masks": pa.list_(pa.binary()),
            "overlaps": pa.list_(pa.list_(pa.float32())),
            "error": pa.string(),
            **PROVENANCE,
        }
    )

    def __post_init__(self) -> None:
        self.model: Model = self.scan.model

    def read(self, trial: TrialPlan) -> tuple[TrialPlan, dict[int, Prepared]]:
        preprocess, entries = self.model.require_preprocess, self.scan.entries
        numbers = {*trial.donors, *trial.lenders, *trial.hosts, *trial.bystanders}
        return trial, {n: prepare(entries[n].image, preprocess, small=False) for n in numbers}

    def process(self, decoded: list[tuple[TrialPlan, dict[int, Prepared]]]) -> list[dict[str, Any]]:
        return [self._row(trial, photos) for trial, photos in decoded]

    def _row(self, trial: TrialPlan, photos: dict[int, Prepared]) -> dict[str, Any]:
        random = Random(0)
        givers = [(number, photos[number]) for number in trial.donors + trial.lenders]
        cutouts = self._cutouts(trial, givers)
        own = dict(zip(trial.donors, cutouts, strict=False))
        columns = self._each_batch(
            lambda batch: self._removed(batch, own, random), givers[: len(own)]
        )
        removed = self._margins(columns, trial)
        pasted = self._margins(self._pasted(trial, photos, cutouts, random), trial)
        return {
            "removed": removed[0::2],
            "removed_control": removed[1::2],
            "pasted": pasted[: len(trial.hosts)],
            "pasted_control": pasted[len(trial.hosts) :],
            "boxes": [cut.box for cut in own.values()],
            "masks": [packed(cut.mask) for cut in own.values()],
            "overlaps": [cut.overlaps for cut in own.values()],
        }

    def _pasted(
        self, trial: TrialPlan, photos: dict[int, Prepared], cutouts: list[_Cutout], random: Random
    ) -> Iterator[Tensor]:
        """The columns of each host with the pattern, and then of the first with random crops."""
        donated = list(islice(cycle(cutouts), len(trial.hosts)))
        bystanders = [(number, photos[number]) for number in trial.bystanders]
        if trial.stronger:
            claims = [cut.claimed for cut in self._cutouts(trial, bystanders)]
        else:
            claims = [torch.zeros(p.input.shape[1:], dtype=torch.bool) for _, p in bystanders]
        stock = [(p.input, claimed) for (_, p), claimed in zip(bystanders, claims, strict=True)]
        crops = [
            _random_crop(cut, pixels, claimed, random)
            for cut, (pixels, claimed) in zip(donated[: trial.controls], cycle(stock))
        ]
        pairs = [*zip(trial.hosts, donated, strict=True), *zip(trial.hosts, crops, strict=False)]
        changed = [(n, photos[n]._replace(input=cut.over(photos[n].input))) for n, cut in pairs]
        return self._each_batch(lambda batch: self.model.infer(batch.inputs).columns, changed)

    def _cutouts(self, trial: TrialPlan, photos: Sequence[tuple[int, Prepared]]) -> list[_Cutout]:
        def cut_out(batch: Batch) -> list[_Cutout]:
            tokens = tokens_of(self.model, batch.inputs)
            pairs = zip(batch.items, tokens.values, strict=True)
            return [self._cutout(trial, item, values, tokens.grid) for item, values in pairs]

        return list(chain.from_iterable(self._each_batch(cut_out, photos)))

    def _cutout(self, trial: TrialPlan, photo: Prepared, tokens: Tensor, grid: Grid) -> _Cutout:
        described = self.space.describe(tokens.flatten(0, 1), grid.shape).view(tokens.shape)
        claimed, overlaps = np.zeros(grid.shape, bool), []
        alone, _ = trial.look.extent(described, ~claimed)
        for look in trial.stronger:
            theirs, _ = look.extent(described, ~claimed)
            overlaps.append(float(theirs[alone].mean()))
            claimed |= with_rim(theirs)
        mask, core, taken = (
            as_pixels(cells, grid, photo.input.shape[1:])
            for cells in (*trial.look.extent(described, ~claimed), claimed)
        )
        return _Cutout(photo.input, mask, corners(core, photo.geometry), taken, overlaps)

    def _removed(self, batch: Batch, cutouts: dict[int, _Cutout], random: Random) -> Tensor:
        """The columns of each photo without the pattern, and then without its shape elsewhere."""
        occlusions = []
        for image, number in enumerate(batch.numbers):
            mask, claimed = cutouts[number].mask, cutouts[number].claimed
            moved = torch.stack([_rolled(mask, random) for _ in range(_PLACES)])
            elsewhere = moved[(moved & (mask | claimed)).sum((1, 2)).argmin()] & ~claimed
            occlusions += [Occlusion(image, ~mask), Occlusion(image, ~elsewhere)]
        occluder = Occluder(self.model, batch.inputs, "zero", self.scan.batch_size)
        return torch.cat(list(occluder.columns(occlusions)))

    def _margins(self, batches: Iterable[Tensor], trial: TrialPlan) -> list[float]:
        each = (self.scan.verdicts.margins(columns)[:, trial.target] for columns in batches)
        margins = [margin for some in each for margin in some.tolist()]
        if not np.isfinite(margins).all():
            raise NotFiniteError("the output holds NaN or infinity: try float32 or bfloat16")
        return margins

    def _each_batch[T](
        self, work: Callable[[Batch], T], photos: Sequence[tuple[int, Prepared]]
    ) -> Iterator[T]:
        def run(some: list[tuple[int, Prepared]]) -> T:
            numbers, items = zip(*some, strict=True)
            return work(Batch.of(items, numbers, self.scan.extras))

        return in_batches(run, photos, lambda _: self.scan.batch_size, lambda p: p[1].input.shape)


def _random_crop(shape: _Cutout, pixels: Tensor, claimed: Tensor, random: Random) -> _Cutout:
    """Another photo's `pixels` in that shape, without those that are `claimed`."""
    layers = _fitted(torch.cat([pixels, claimed[None].to(pixels)]), shape.pixels)
    moved = [_rolled(layers, random) for _ in range(_PLACES)]
    masks = [shape.mask & (each[-1] == 0).cpu() for each in moved]
    best = int(torch.stack(masks).sum((1, 2)).argmax())
    return shape._replace(pixels=moved[best][:-1], mask=masks[best])


def _fitted(pixels: Tensor, like: Tensor) -> Tensor:
    if pixels.shape[1:] == like.shape[1:]:
        return pixels
    return F.interpolate(pixels[None].float(), like.shape[1:], mode="bilinear")[0]


def _rolled(values: Tensor, random: Random) -> Tensor:
    return values.roll([random.randrange(side) for side in values.shape[-2:]], (-2, -1))
