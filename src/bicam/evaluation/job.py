"""Scoring one method on one case, as a job for the runner."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, final

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.datasets import Case
from bicam.evaluation.checking import SHARE
from bicam.evaluation.deletion import Faithfulness, faithfulness
from bicam.evaluation.maps import values_of
from bicam.evaluation.regions import score_regions
from bicam.evaluation.sanity import PARTS, randomised, similarity
from bicam.explanation import Explanation, explain
from bicam.images import Geometry
from bicam.methods import find_method, parse_method
from bicam.models import Model
from bicam.runs import PROVENANCE, Job

METRICS = ("faithfulness", "removal", "localization", "sanity")
CONTROLS = ("random", "centre", "whole image")
MEASURES = ("probability", "accuracy", "logit")
"""Those whose curves are stored."""
STANDS_IN = {(metric, "whole image"): "random" for metric in ("faithfulness", "removal")}
"""A flat map is all ties and is removed in random order, so it shares that control's curves."""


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
class EvaluationJob(Job):
    model: Model
    classes: dict[int, int]
    """The model's class for each of the dataset's."""
    grid: tuple[int, ...]
    boxes: bool
    thresholds: list[float]
    steps: int | None
    fill: str
    rank_pixels: bool
    seed: int
    batch_size: int

    cumulative = True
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
            **PROVENANCE,
        }
    )

    def read(self, item: Item) -> _Decoded:
        steps = self.model.require_preprocess()
        pixels, regions = item.case.input(steps), item.case.regions()
        masks = (
            None if regions is None else steps.masks(regions, (pixels.shape[1], pixels.shape[2]))
        )
        return _Decoded(item, pixels, masks)

    def process(self, decoded: list[_Decoded]) -> list[dict[str, Any]]:
        groups = groupby(decoded, key=lambda d: d.item.method)
        return [row for _, group in groups for row in self._rows([*group])]

    @cached_property
    def _randomised(self) -> dict[str, Model]:
        return {part: randomised(self.model, part, self.seed) for part in PARTS}

    def _targets(self, group: list[_Decoded]) -> list[int]:
        return [self.classes[d.item.case.target] for d in group]

    def _maps(self, model: Model, group: list[_Decoded]) -> Explanation | Tensor:
        if (method := group[0].item.method) in CONTROLS:
            maps = [control_map(method, self.grid, d.item.name, self.seed) for d in group]
            return torch.stack(maps)[:, None]
        name, settings = parse_method(method)
        inputs = [d.input for d in group]
        size = max(1, self.batch_size // find_method(name).cost(settings).memory)
        target = self._targets(group)
        return explain(model, inputs, target=target, method=name, batch_size=size, **settings)

    def _rows(self, group: list[_Decoded]) -> list[dict[str, Any]]:
        """One method's rows. The metrics of a case share its map."""
        cases = {d.item.name: d for d in group}
        maps = self._maps(self.model, [*cases.values()])
        own = {name: maps[number : number + 1] for number, name in enumerate(cases)}
        found: dict[tuple[str, str], dict[str, Any]] = {}
        scorers = self._faithfulness, self._removal, self._localization, self._sanity
        for metric, score in zip(METRICS, scorers, strict=True):
            if some := [d for d in group if d.item.metric == metric]:
                scores = score([own[d.item.name] for d in some], some)
                found |= {(metric, d.item.name): s for d, s in zip(some, scores, strict=True)}
        rows = []
        for (metric, _, name, case), _, _ in group:
            row = {}
            if isinstance(result := own[name], Explanation):
                row["correct"] = int(result.logits.argmax()) == self.classes[case.target]
            rows.append(row | found[metric, name])
        return rows

    def _curves(
        self, each: list[Any], group: list[_Decoded], steps: int | list[float]
    ) -> Faithfulness:
        maps, inputs = _joined(each), [d.input for d in group]
        if self.rank_pixels:
            maps = F.interpolate(values_of(maps), inputs[0].shape[1:], mode="bilinear")
        return faithfulness(
            self.model,
            inputs,
            maps,
            target=self._targets(group),
            steps=steps,
            fill=self.fill,
            seed=self.seed,
            batch_size=self.batch_size,
        )

    def _faithfulness(self, each: list[Any], group: list[_Decoded]) -> list[dict[str, Any]]:
        return _curve_rows(self._curves(each, group, self.steps or self.grid[0] * self.grid[1]))

    def _removal(self, each: list[Any], group: list[_Decoded]) -> list[dict[str, Any]]:
        """In log-odds, which still move where a probability has rounded to 1."""
        curves = self._curves(each, group, [SHARE])
        red, blue = (order["log-odds"][:, 0].tolist() for order in (curves.mif, curves.lif))
        return [
            {"scores": {"red_lowers": float(r[1] < r[0]), "blue_raises": float(b[1] > b[0])}}
            for r, b in zip(red, blue, strict=True)
        ]

    def _sanity(self, each: list[Any], group: list[_Decoded]) -> list[dict[str, Any]]:
        alike = {
            f"random_{part}": similarity(_joined(each), self._maps(model, group))[:, 0].tolist()
            for part, model in self._randomised.items()
        }
        return [{"scores": {name: v[i] for name, v in alike.items()}} for i in range(len(group))]

    def _localization(self, each: list[Any], group: list[_Decoded]) -> list[dict[str, Any]]:
        return [{"scores": self._localize(*pair)} for pair in zip(each, group, strict=True)]

    def _localize(self, maps: Explanation | Tensor, decoded: _Decoded) -> dict[str, float]:
        assert decoded.regions is not None
        target, rival, void = decoded.regions
        if isinstance(maps, Explanation):
            heat, signed = maps.heatmap().numpy(), maps.signed
        else:
            heat, signed = Geometry.whole(*target.shape).project(maps[0, 0].numpy()), True
        rival = None if decoded.item.case.rival is None else rival
        return score_regions(heat, target, rival, void, self.boxes, signed, self.thresholds)


def _joined(each: list[Any]) -> Explanation | Tensor:
    return torch.cat(each) if isinstance(each[0], Tensor) else Explanation.join(each, len(each))


def _curve_rows(result: Faithfulness) -> list[dict[str, Any]]:
    lif, mif = result.areas()
    scores = {"lif": lif, "mif": mif, "faithfulness": lif - mif}
    scores |= {f"faithfulness_{measure}": result.score(measure) for measure in MEASURES[1:]}
    curves = {f"lif_{m}": result.lif[m] for m in MEASURES} | {
        f"mif_{m}": result.mif[m] for m in MEASURES
    }
    return [
        {
            "scores": {name: float(values[i, 0]) for name, values in scores.items()},
            "curves": {name: values[i, 0].tolist() for name, values in curves.items()}
            | {"removed": result.fractions.tolist()},
        }
        for i in range(len(lif))
    ]
