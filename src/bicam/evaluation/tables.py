"""From a run's rows to means, paired differences and curves."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, final

import numpy as np

from bicam.errors import BicamError
from bicam.evaluation.deletion import ORDERS
from bicam.evaluation.job import CONTROLS, STANDS_IN
from bicam.files import PathLike, save_records
from bicam.statistics import interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@final
@dataclass(frozen=True)
class Evaluation:
    """`records` has one entry per metric, score and method, ready for a data frame.

    `margin` is the half-width of the mean's 95% interval. `difference` is to the first method,
    on the same cases, with its own paired margin. Cases from one photo count as one draw.
    """

    records: list[dict[str, Any]]
    curves: dict[str, dict[str, np.ndarray]]
    """Per method, the mean of each faithfulness curve, and the share `removed` along it."""
    failed: list[str]
    folder: PathLike | None
    reused: int = 0
    """How many rows the folder held already, of the `total`: one per case, method and metric."""
    total: int = 0
    skipped: list[str] = field(default_factory=list)
    """The dataset's files that are not images."""

    def mean(self, method: str, score: str) -> float:
        for record in self.records:
            if (record["method"], record["score"]) == (method, score):
                return record["mean"]
        raise BicamError(f"there is no score {score!r} for {method!r}")

    def save(self, path: PathLike) -> None:
        """Write the records as `.csv` or `.json`."""
        save_records(path, self.records)

    def plot(self, measure: str = "probability") -> Figure:
        from bicam.drawing import Chart, draw_curves

        if not self.curves:
            raise BicamError("there are no curves to plot: evaluate the faithfulness metric")
        charts = [
            Chart(
                title,
                "share removed",
                measure,
                {m: (c["removed"], c[f"{order}_{measure}"]) for m, c in self.curves.items()},
            )
            for order, title in ORDERS.items()
        ]
        return draw_curves(charts, dashed=CONTROLS)


def summarise(
    rows: list[dict[str, Any]],
    metrics: Sequence[str],
    methods: Sequence[str],
    only_correct: bool,
    failed: list[str],
    folder: PathLike | None,
) -> Evaluation:
    groups: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for row in rows:
        groups[row["metric"], row["method"]].append(row)
    for (metric, method), other in STANDS_IN.items():
        groups[metric, method] = groups[metric, other]
    records = []
    for metric in metrics:
        first = groups[metric, methods[0]]
        everyone = metric != "localization" or not only_correct
        photos = sorted({row["photo"] for row in first if everyone or row["correct"]})
        if not photos:
            failed = [*failed, f"{metric} has no photo to count (boxes count correct ones only)"]
            continue
        reference, count = _per_photo(first, photos)
        for method in methods:
            for score, values in _per_photo(groups[metric, method], photos)[0].items():
                mean, margin = interval(values)
                paired = method != methods[0] and score in reference
                difference, spread = interval(values - reference[score]) if paired else (None, None)
                records.append(
                    {
                        "metric": metric,
                        "score": score,
                        "method": method,
                        "n": count,
                        "mean": mean,
                        "margin": margin,
                        "difference": difference,
                        "difference_margin": spread,
                    }
                )
    if not records:
        raise BicamError(failed[0])
    curves = {}
    for method in methods:
        each = [dict(row["curves"]) for row in groups["faithfulness", method]]
        if each and ("faithfulness", method) not in STANDS_IN:
            curves[method] = {name: np.mean([c[name] for c in each], axis=0) for name in each[0]}
    return Evaluation(records, curves, failed, folder)


def _per_photo(rows: list[dict[str, Any]], photos: list[str]) -> tuple[dict[str, np.ndarray], int]:
    """Each score's mean per photo, and the number of cases behind them."""
    found: dict[str, list[dict[str, float]]] = {photo: [] for photo in photos}
    for row in rows:
        found.get(row["photo"], []).append(dict(row["scores"]))
    scores = {
        name: np.array([sum(case[name] for case in cases) / len(cases) for cases in found.values()])
        for name in found[photos[0]][0]
    }
    return scores, sum(map(len, found.values()))
