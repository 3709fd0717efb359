"""From a run's rows to means, paired differences and curves."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, final

import numpy as np

from bicam.errors import BicamError
from bicam.evaluation.deletion import ORDERS
from bicam.evaluation.job import CONTROLS, STANDS_IN
from bicam.evaluation.tasks import key_of
from bicam.files import PathLike, save_records
from bicam.statistics import interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]
Rows = list[Row]


@final
@dataclass(frozen=True)
class Evaluation:
    """`records` has one entry per metric, score and method, ready for a data frame.

    `margin` is the half-width of the mean's 95% interval. `difference` is to the first method,
    on the same cases, with its own paired margin. Cases from one photo count as one draw. A case
    on which a method failed counts for no method.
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
    rows: Rows,
    metrics: Sequence[str],
    methods: Sequence[str],
    only_correct: bool,
    failed: list[str],
    folder: PathLike | None,
) -> Evaluation:
    records, curves = [], {}
    for metric in metrics:
        by_method = _paired(rows, metric, methods)
        first = by_method.get(methods[0], [])
        everyone = metric != "localization" or not only_correct
        photos = sorted({row["photo"] for row in first if everyone or row["correct"]})
        if not photos:
            why = "boxes count correct ones only" if first else "a method failed on each"
            failed = [*failed, f"{metric} has no photo to count ({why})"]
            continue
        reference, count = _per_photo(first, photos)
        for method, own in by_method.items():
            if metric == "faithfulness" and (metric, method) not in STANDS_IN:
                curves[method] = _mean_curves(own)
            for score, values in _per_photo(own, photos)[0].items():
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
    return Evaluation(records, curves, failed, folder)


def _paired(rows: Rows, metric: str, methods: Sequence[str]) -> dict[str, Rows]:
    """Each method's rows for the cases on which none failed. One that always failed is left out."""
    by_method: dict[str, dict[str, Row]] = {}
    for method in methods:
        prefix = key_of(metric, STANDS_IN.get((metric, method), method), "")
        own = {
            row["key"].removeprefix(prefix): row for row in rows if row["key"].startswith(prefix)
        }
        if own:
            by_method[method] = own
    return {
        method: [
            row for case, row in own.items() if all(case in each for each in by_method.values())
        ]
        for method, own in by_method.items()
    }


def _mean_curves(rows: Rows) -> dict[str, np.ndarray]:
    each = [dict(row["curves"]) for row in rows]
    return {name: np.mean([curves[name] for curves in each], axis=0) for name in each[0]}


def _per_photo(rows: Rows, photos: list[str]) -> tuple[dict[str, np.ndarray], int]:
    """Each score's mean for each of these photos, and the number of cases behind them."""
    found: dict[str, list[dict[str, float]]] = {photo: [] for photo in photos}
    for row in rows:
        if row["photo"] in found:
            found[row["photo"]].append(dict(row["scores"]))
    scores = {
        name: np.array([sum(case[name] for case in cases) / len(cases) for cases in found.values()])
        for name in found[photos[0]][0]
    }
    return scores, sum(map(len, found.values()))
