"""Scoring one method on one case, as a job for the runner."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, final

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.datasets import Case
from bicam.evaluation.deletion import MEASURES, Faithfulness, faithfulness
from bicam.evaluation.regions import score_regions
from bicam.evaluation.sanity import PARTS, randomised, similarity
from bicam.explanation import Explanation, explain
from bicam.images import Geometry
from bicam.methods import parse_method
from bicam.models import Model
from bicam.runs import Job

METRICS = ("faithfulness", "localization", "sanity")
CONTROLS = ("random", "centre", "whole image")


class Item(NamedTuple):
    metric: str
    method: str
    name: str
    case: Case


class _Decoded(NamedTuple):
    item: Item
    input: Tensor
    regions: np.ndarray | None


def control_map(control: str, grid: tuple[int, ...], name: str, seed: int) -> Tensor:
    """A map that knows nothing of the model."""
    if control == "random":
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return torch.randn(grid, generator=generator)
    if control == "centre":
        down, across = ((torch.arange(n) + 0.5) / n - 0.5 for n in grid)
        return torch.exp(-(down[:, None] ** 2 + across**2) / (2 * 0.25**2))
    return torch.ones(grid)


@final
@dataclass
class Scoring(Job):
    model: Model
    classes: dict[int, int]
    """The model's class for each of the dataset's."""
    grid: tuple[int, ...]
    boxes: bool
    steps: int | None
    fill: str
    rank_pixels: bool
    seed: int
    batch_size: int

    schema = pa.schema(
        {
            "key": pa.string(),
            "metric": pa.string(),
            "method": pa.string(),
            "photo": pa.string(),
            "correct": pa.bool_(),
            "scores": pa.map_(pa.string(), pa.float64()),
            "curves": pa.map_(pa.string(), pa.list_(pa.float32())),
            "error": pa.string(),
        }
    )

    def read(self, item: Item) -> _Decoded:
        preprocess, (photo, regions) = self.model.require_preprocess(), item.case.load()
        masks = None
        if regions is not None:
            alike = replace(preprocess, interpolation="nearest", mean=(0, 0, 0), std=(1, 1, 1))
            masks = alike.pixels(regions)[0].numpy() > 0
        return _Decoded(item, preprocess.normalise(preprocess.pixels(photo)[0]), masks)

    def process(self, decoded: list[_Decoded]) -> list[dict[str, Any]]:
        groups = groupby(decoded, key=lambda d: (d.item.metric, d.item.method))
        return [row for (metric, method), group in groups for row in self._rows(metric, method, [*group])]

    @cached_property
    def _randomised(self) -> dict[str, Model]:
        return {part: randomised(self.model, part, self.seed) for part in PARTS}

    def _rows(self, metric: str, method: str, group: list[_Decoded]) -> list[dict[str, Any]]:
        inputs = torch.stack([d.input for d in group])
        target = [self.classes[d.item.case.target] for d in group]

        def maps_of(model: Model) -> Explanation | Tensor:
            if method in CONTROLS:
                maps = [control_map(method, self.grid, d.item.name, self.seed) for d in group]
                return torch.stack(maps)[:, None]
            name, settings = parse_method(method)
            return explain(model, inputs, target=target, method=name, **settings)

        maps = maps_of(self.model)
        rows: list[dict[str, Any]] = [
            {"metric": metric, "method": method, "photo": str(d.item.case.samples[0].path)} for d in group
        ]
        if isinstance(maps, Explanation):
            for row, predicted, true in zip(rows, maps.logits.argmax(1), target, strict=True):
                row["correct"] = bool(predicted == true)
        if metric == "localization":
            found = [{"scores": self._localize(maps[i : i + 1], d)} for i, d in enumerate(group)]
        elif metric == "sanity":
            alike = {p: similarity(maps, maps_of(m)) for p, m in self._randomised.items()}
            found = [{"scores": {f"random_{p}": float(alike[p][i]) for p in PARTS}} for i in range(len(group))]
        else:
            if self.rank_pixels:
                values = maps.values if isinstance(maps, Explanation) else maps
                maps = F.interpolate(values, inputs.shape[2:], mode="bilinear")
            steps = self.steps or self.grid[0] * self.grid[1]
            found = _curve_rows(faithfulness(self.model, inputs, maps, target=target, steps=steps, fill=self.fill, seed=self.seed))
        return [row | extra for row, extra in zip(rows, found, strict=True)]

    def _localize(self, maps: Explanation | Tensor, decoded: _Decoded) -> dict[str, float]:
        assert decoded.regions is not None
        target, rival, void = decoded.regions
        if isinstance(maps, Explanation):
            heat, signed = maps.heatmap().numpy(), maps.signed
        else:
            heat, signed = Geometry.whole(*target.shape).project(maps[0, 0].numpy()), True
        rival = None if decoded.item.case.rival is None else rival
        return score_regions(heat, target, rival, void, self.boxes, signed)


def _curve_rows(result: Faithfulness) -> list[dict[str, Any]]:
    lif, mif = result.areas()
    scores = {"lif": lif, "mif": mif, "faithfulness": lif - mif}
    scores |= {f"faithfulness_{measure}": result.score(measure) for measure in MEASURES[1:]}
    curves = {f"lif_{m}": result.lif[m] for m in MEASURES} | {f"mif_{m}": result.mif[m] for m in MEASURES}
    return [
        {
            "scores": {name: float(values[i, 0]) for name, values in scores.items()},
            "curves": {name: values[i, 0].tolist() for name, values in curves.items()}
            | {"removed": result.fractions.tolist()},
        }
        for i in range(len(lif))
    ]
