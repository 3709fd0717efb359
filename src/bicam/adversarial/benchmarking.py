"""The paper's PNR experiment, and the detector beside simpler scores."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, final

import numpy as np
import torch

from bicam.adversarial.attacking import KINDS
from bicam.adversarial.detector import VERSION, Detector
from bicam.adversarial.trials import CLEAN, JPEG, NOISE, Trial, Trials, split_attack
from bicam.datasets import ClassMap, match_classes, open_dataset
from bicam.errors import BicamError, check_choice, check_count, failing_as
from bicam.explanation import model_structure
from bicam.files import PathLike
from bicam.images import Inputs
from bicam.models import Source, load
from bicam.models.identity import identify
from bicam.runs import Outcome, method_facts, outside, rows_of, run, storable
from bicam.statistics import Ranking

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = list[dict[str, Any]]


@final
@dataclass(frozen=True)
class Benchmark:
    tables: dict[str, Rows]
    rankings: dict[str, dict[str, Ranking]]
    """Per attack and score."""
    failed: list[str]
    reused: int
    """How many rows the folder held already, of the `total`: one per version of a photo."""
    total: int
    skipped: list[str]
    """The dataset's files that are not images."""

    def plot(self) -> "Figure":
        from bicam.drawing import Chart, draw_curves

        if not self.rankings:
            raise BicamError("there are no ROC curves to plot: no attack succeeded")
        return draw_curves(
            [
                Chart(
                    attack, "false alarms", "detected", {name: r.roc for name, r in scores.items()}
                )
                for attack, scores in self.rankings.items()
            ]
        )


def benchmark(
    model: Source,
    dataset: PathLike,
    output: PathLike,
    *,
    detector: Detector | None = None,
    attacks: Sequence[str] | None = None,
    split: str = "val",
    photos: slice = slice(None),
    limit: int | None = None,
    class_map: ClassMap = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Benchmark:
    """Attack up to `limit` correct photos, and rank the successes against all the clean ones.

    An attack is a name with any budget, as in "pgd:2". `output` keeps the attacked images and
    their scores, so a later call computes only what is new or changed.
    """
    attacks = list(dict.fromkeys(attacks or KINDS[:3]))
    for version in attacks:
        with failing_as(f"the budget in {version!r} is not a whole number", ValueError):
            kind, budget = split_attack(version)
        check_choice("the attack", kind, KINDS)
        check_count("the budget", budget)
    data, loaded = open_dataset(dataset, split), load(model)
    samples = [sample for sample in data.samples[photos] if sample.classes]
    if not samples:
        raise BicamError(f"the chosen photos of {dataset} give nothing to attack")
    blank = loaded.blank_input()
    readout = model_structure(loaded, Inputs(blank[None]), "bicam").readout
    loaded, labels = loaded.as_classifier(readout, "an attack"), readout.labels
    matched = match_classes(
        sorted({data.names[c] for s in samples for c in s.classes}), labels, class_map, data.names
    )
    truths = {s.path: tuple(matched[data.names[c]] for c in s.classes) for s in samples}
    job = Trials(loaded, len(labels.names), seed, batch_size or loaded.batch_size(blank, 2))
    settings = {
        "job": "attack",
        "features": VERSION,
        **identify(loaded).fields,
        **method_facts("bicam", {}),
        "task": loaded.task,
        "seed": seed,
    }
    outcomes: list[Outcome] = []

    def tried(versions: Sequence[str], paths: Sequence[Any]) -> dict[str, Rows]:
        tasks = [Trial(v, path, truths[path]).task() for v in versions for path in paths]
        outcomes.append(run(output, job, tasks, settings, progress=progress))
        found: dict[str, Rows] = defaultdict(list)
        for row in rows_of(output, tasks, [name for name in job.schema.names if name != "png"]):
            found[row["version"]].append(row)
        return found

    harmless = tried([CLEAN, NOISE] + [JPEG] * bool(detector), [*truths])
    right = {row["path"] for row in harmless[CLEAN] if not row["wrong"]}
    if not (victims := [path for path in truths if storable(str(path)) in right][:limit]):
        raise BicamError(f"none of the chosen photos of {dataset} is classified correctly")
    successes = {
        v: [row for row in rows if row["wrong"]] for v, rows in tried(attacks, victims).items()
    }
    successes = {version: successes[version] for version in attacks if successes[version]}

    before = {row["path"]: row["pnr"] for row in harmless[CLEAN]}
    tables = {
        "attacks": [
            {"attack": v, "tried": len(victims), "succeeded": len(successes.get(v, []))}
            for v in attacks
        ],
        "change in PNR, which needs the clean copy": [
            _paper_row(version, np.array([row["pnr"] - before[row["path"]] for row in rows]))
            for version, rows in (successes | {NOISE: harmless[NOISE]}).items()
        ],
    }
    clean = _scores(harmless[CLEAN], detector)
    rankings = {
        version: {
            name: _ranking(clean[name], values) for name, values in _scores(rows, detector).items()
        }
        for version, rows in successes.items()
    }
    if rankings:
        tables["scores of one image"] = [
            {
                "attack": version,
                "score": name,
                "attacked": len(successes[version]),
                "clean": len(before),
                "auroc": r.auroc,
                "aupr": r.average_precision,
                "detected_at_5%": r.detection_rate(0.05),
            }
            for version, scores in rankings.items()
            for name, r in scores.items()
        ]
    if detector:
        tables["flagged at the detector's threshold"] = [
            {
                "images": version,
                "n": len(rows),
                "flagged": float((_scores(rows, detector)["detector"] > detector.threshold).mean()),
            }
            for version, rows in (
                {v: harmless[v] for v in (CLEAN, NOISE, JPEG)} | successes
            ).items()
        ]
    return Benchmark(
        tables,
        rankings,
        failed=sorted({error for outcome in outcomes for error in outcome.failed}),
        reused=sum(outcome.reused for outcome in outcomes),
        total=sum(outcome.total for outcome in outcomes),
        skipped=outside(output, data.skipped),
    )


def _ranking(clean: np.ndarray, changed: np.ndarray) -> Ranking:
    return Ranking.of(np.append(clean, changed), np.arange(len(clean) + len(changed)) >= len(clean))


def _scores(rows: Rows, detector: Detector | None) -> dict[str, np.ndarray]:
    """Higher is taken as more suspicious, so an AUROC under 0.5 means that attacks lower it."""
    columns = {"PNR": "pnr", "top probability": "confidence", "feature squeezing": "squeezing"}
    scores = {name: np.array([row[column] for row in rows]) for name, column in columns.items()}
    if detector is None:
        return scores
    return {
        "detector": detector.combine(torch.tensor([row["instability"] for row in rows])).numpy()
    } | scores


def _paper_row(version: str, change: np.ndarray) -> dict[str, Any]:
    """A clean photo's change from itself is exactly zero."""
    ranking = _ranking(np.zeros_like(change), change)
    return {
        "change": version,
        "n": len(change),
        "mean": float(change.mean()),
        "std": float(change.std()),
        "auroc": ranking.auroc,
        "aupr": ranking.average_precision,
        "youden_threshold": ranking.youden_threshold,
        "auroc_of_magnitude": _ranking(np.zeros_like(change), np.abs(change)).auroc,
    }
