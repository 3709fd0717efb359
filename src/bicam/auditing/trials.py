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

from bicam.auditing.evidence import Gathering
from bicam.auditing.patterns import Look
from bicam.auditing.tokens import Space, tokens_of
from bicam.batching import in_batches
from bicam.errors import NotFiniteError
from bicam.explanation.occluding import Occluder, Occlusion
from bicam.images import Batch, Geometry, Prepared, prepare
from bicam.models import Model
from bicam.runs import PROVENANCE, Job
from bicam.tracing import Grid

VERSION = 1
"""Of the columns, and of the recipe that fills them."""
REMOVALS, PASTINGS = ("removed", "removed_control"), ("pasted", "pasted_control")
MARGINS = (*REMOVALS, *PASTINGS)
_MASK_SIDE = 56
Corners = tuple[int, int, int, int]


class Trial(NamedTuple):
    """One pattern, and the photos to test it with by their positions in the source."""

    target: int
    look: Look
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
            "error": pa.string(),
            **PROVENANCE,
        }
    )

    def __post_init__(self) -> None:
        self.model: Model = self.scan.model

    def read(self, trial: Trial) -> tuple[Trial, dict[int, Prepared]]:
        preprocess, entries = self.model.require_preprocess, self.scan.entries
        numbers = {*trial.donors, *trial.lenders, *trial.hosts, *trial.bystanders}
        return trial, {n: prepare(entries[n].image, preprocess, small=False) for n in numbers}

    def process(self, decoded: list[tuple[Trial, dict[int, Prepared]]]) -> list[dict[str, Any]]:
        return [self._row(trial, photos) for trial, photos in decoded]

    def _row(self, trial: Trial, photos: dict[int, Prepared]) -> dict[str, Any]:
        random = Random(0)
        givers = [(number, photos[number]) for number in trial.donors + trial.lenders]
        found = self._each_batch(lambda batch: self._cut_out(batch, trial.look), givers)
        cutouts = list(chain.from_iterable(found))
        masks = {number: cut.mask for number, cut in zip(trial.donors, cutouts, strict=False)}
        columns = self._each_batch(
            lambda batch: self._removed(batch, masks, random), givers[: len(masks)]
        )
        removed = self._margins(columns, trial)
        pasted = self._margins(self._pasted(trial, photos, cutouts, random), trial)
        return {
            "removed": removed[0::2],
            "removed_control": removed[1::2],
            "pasted": pasted[: len(trial.hosts)],
            "pasted_control": pasted[len(trial.hosts) :],
            "boxes": [cut.box for cut in cutouts[: len(masks)]],
            "masks": [_packed(mask) for mask in masks.values()],
        }

    def _pasted(
        self, trial: Trial, photos: dict[int, Prepared], cutouts: list[_Cutout], random: Random
    ) -> Iterator[Tensor]:
        """The columns of each host with the pattern, and then of the first with random crops."""
        donated = list(islice(cycle(cutouts), len(trial.hosts)))
        crops = [
            cut._replace(pixels=_rolled(_fitted(photos[number].input, cut.pixels), random))
            for cut, number in zip(donated[: trial.controls], cycle(trial.bystanders))
        ]
        pairs = [*zip(trial.hosts, donated, strict=True), *zip(trial.hosts, crops, strict=False)]
        changed = [(n, photos[n]._replace(input=cut.over(photos[n].input))) for n, cut in pairs]
        return self._each_batch(lambda batch: self.model.infer(batch.inputs).columns, changed)

    def _cut_out(self, batch: Batch, look: Look) -> list[_Cutout]:
        tokens, cutouts = tokens_of(self.model, batch.inputs), []
        for values, item in zip(tokens.values, batch.items, strict=True):
            described = self.space.describe(values.flatten(0, 1), tokens.grid.shape)
            whole, core = (
                _as_pixels(cells, tokens.grid, item.input.shape[1:])
                for cells in look.extent(described.view(values.shape))
            )
            cutouts.append(_Cutout(item.input, whole, _corners(core, item.geometry)))
        return cutouts

    def _removed(self, batch: Batch, masks: dict[int, Tensor], random: Random) -> Tensor:
        """The columns of each photo without the pattern, and then without its shape elsewhere."""
        occlusions = []
        for image, number in enumerate(batch.numbers):
            mask = masks[number]
            moved = [_rolled(mask, random) for _ in range(8)]
            elsewhere = moved[int((torch.stack(moved) & mask).sum((1, 2)).argmin())]
            occlusions += [Occlusion(image, ~mask), Occlusion(image, ~elsewhere)]
        occluder = Occluder(self.model, batch.inputs, "zero", self.scan.batch_size)
        return torch.cat(list(occluder.columns(occlusions)))

    def _margins(self, batches: Iterable[Tensor], trial: Trial) -> list[float]:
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


def _packed(mask: Tensor) -> bytes:
    small = F.interpolate(mask[None, None].float(), (_MASK_SIDE, _MASK_SIDE), mode="nearest-exact")
    return np.packbits(small.bool().cpu().numpy()).tobytes()


def unpacked(mask: bytes) -> np.ndarray:
    """A row's mask, as a square that stands for the model's input."""
    return np.unpackbits(np.frombuffer(mask, np.uint8)).reshape(_MASK_SIDE, _MASK_SIDE) > 0


def _fitted(pixels: Tensor, like: Tensor) -> Tensor:
    if pixels.shape[1:] == like.shape[1:]:
        return pixels
    return F.interpolate(pixels[None].float(), like.shape[1:], mode="bilinear")[0]


def _rolled(values: Tensor, random: Random) -> Tensor:
    return values.roll([random.randrange(side) for side in values.shape[-2:]], (-2, -1))


def _as_pixels(cells: np.ndarray, grid: Grid, shape: Sequence[int]) -> Tensor:
    """Each pixel of the model's input takes the value of the nearest cell."""
    rows, cols = (
        ((np.arange(side) + 0.5 - axis.start) / axis.pitch).clip(0, axis.cells - 1).astype(int)
        for axis, side in zip(grid, shape, strict=True)
    )
    return torch.from_numpy(cells[rows][:, cols])


def _corners(mask: Tensor, geometry: Geometry) -> Corners:
    """Of a mask on the model's input, in the upright photo."""
    spans = []
    for axis in (0, 1):
        at = mask.any(1 - axis).nonzero()[:, 0].tolist() or [0, mask.shape[axis] - 1]
        ends = np.array([at[0], at[-1] + 1]) / mask.shape[axis] * geometry.view[axis + 2]
        start, end = (geometry.view[axis] + ends).round().astype(int).tolist()
        start = min(max(start, 0), geometry.size[axis] - 1)
        spans.append((start, min(max(end, start + 1), geometry.size[axis])))
    (top, bottom), (left, right) = spans
    return left, top, right, bottom
