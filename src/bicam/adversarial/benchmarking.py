"""The paper's PNR experiment, and the detector beside simpler scores."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, final

import numpy as np

from bicam.adversarial.attacking import KINDS
from bicam.adversarial.detector import Detector
from bicam.adversarial.harmless import CLEAN, HARMLESS, NOISE
from bicam.adversarial.trials import VERSION, Screenings, Trial, Trials, split_attack
from bicam.datasets import ClassMap, match_classes, open_dataset
from bicam.errors import BicamError, check_choice, check_count, failing_as
from bicam.explanation import model_structure
from bicam.files import PathLike
from bicam.images import Inputs
from bicam.models import Source, load
from bicam.models.identity import identify
from bicam.runs import (
    Job,
    Outcome,
    method_facts,
    outside,
    read_rows,
    rows_of,
    run,
    shard_paths,
    storable,
)
from bicam.statistics import Ranking

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]
Rows = list[Row]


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
    their scores, so a later call computes only what is new or changed, also with another detector.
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
    paths = {storable(str(path)): path for path in truths}
    size = batch_size or loaded.batch_size(blank, 2)
    settings = {"trials": VERSION, **identify(loaded).fields, "task": loaded.task, "seed": seed}
    outcomes: list[Outcome] = []

    def results(folder: PathLike, job: Job, trials: list[Trial], facts: Row) -> dict[str, Rows]:
        tasks = [trial.task() for trial in trials]
        outcomes.append(run(folder, job, tasks, settings | facts, progress=progress))
        found: dict[str, Rows] = defaultdict(list)
        for row in rows_of(folder, tasks, [name for name in job.schema.names if name != "png"]):
            found[row["version"]].append(row)
        return found

    def trial(version: str, name: str, attacked: Path | None = None) -> Trial:
        return Trial(version, paths[name], truths[paths[name]], attacked)

    def tried(versions: Sequence[str], names: Sequence[str]) -> dict[str, Rows]:
        job = Trials(loaded, len(labels.names), seed, size)
        trials = [trial(version, name) for version in versions for name in names]
        return results(output, job, trials, {"job": "attack", **method_facts("bicam", {})})

    harmless = tried([CLEAN, NOISE], [*paths])
    before = {row["path"]: row["pnr"] for row in harmless[CLEAN]}
    if not (victims := [row["path"] for row in harmless[CLEAN] if not row["wrong"]][:limit]):
        raise BicamError(f"none of the chosen photos of {dataset} is classified correctly")
    attacked = tried(attacks, victims)
    successes = {v: rows for v in attacks if (rows := [r for r in attacked[v] if r["wrong"]])}
    scores = {v: _simple_scores(rows) for v, rows in ({CLEAN: harmless[CLEAN]} | successes).items()}
    flagged = []
    if detector:
        trials = [trial(version, name) for version in HARMLESS for name in before]
        job, facts = Screenings(loaded, detector, seed, size), {"detector": detector.digest()}
        with _as_files(output, [row for rows in successes.values() for row in rows]) as files:
            trials += [trial(row["version"], row["path"], file) for row, file in files]
            screened = results(Path(output, "detector"), job, trials, {"job": "screen", **facts})
        for version, rows in screened.items():
            own = np.array([row["detector"] for row in rows])
            share = float((own > detector.threshold).mean())
            flagged.append({"images": version, "n": len(rows), "flagged": share})
            if version in scores:
                scores[version] = {"detector": own} | scores[version]
    rankings = {
        version: {name: _ranking(scores[CLEAN][name], own) for name, own in scores[version].items()}
        for version in successes
    }
    tables = {
        "attacks": [
            {"attack": v, "tried": len(victims), "succeeded": len(successes.get(v, []))}
            for v in attacks
        ],
        "change in PNR, which needs the clean copy": [
            _paper_row(version, np.array([row["pnr"] - before[row["path"]] for row in rows]))
            for version, rows in (successes | {NOISE: harmless[NOISE]}).items()
        ],
        "scores of one image": [
            _score_row(version, name, ranking)
            for version, each in rankings.items()
            for name, ranking in each.items()
        ],
        "flagged at the detector's threshold": flagged,
    }
    return Benchmark(
        {title: rows for title, rows in tables.items() if rows},
        rankings,
        failed=sorted({error for outcome in outcomes for error in outcome.failed}),
        reused=sum(outcome.reused for outcome in outcomes),
        total=sum(outcome.total for outcome in outcomes),
        skipped=outside(output, data.skipped),
    )


@contextmanager
def _as_files(run_folder: PathLike, rows: Rows) -> Iterator[list[tuple[Row, Path]]]:
    """Each row with its attacked image in a temporary file, as all might not fit in memory."""
    with TemporaryDirectory() as scratch:
        files = {row["key"]: Path(scratch, f"{number}.png") for number, row in enumerate(rows)}
        for shard in shard_paths(run_folder, "part"):
            for stored in read_rows([shard], ["key", "png"]):
                if file := files.get(stored["key"]):
                    file.write_bytes(stored["png"])
        yield list(zip(rows, files.values(), strict=True))


def _ranking(clean: np.ndarray, changed: np.ndarray) -> Ranking:
    return Ranking.of(np.append(clean, changed), np.arange(len(clean) + len(changed)) >= len(clean))


def _simple_scores(rows: Rows) -> dict[str, np.ndarray]:
    """Higher is taken as more suspicious, so an AUROC under 0.5 means that attacks lower it."""
    columns = {"PNR": "pnr", "top probability": "confidence", "feature squeezing": "squeezing"}
    return {name: np.array([row[column] for row in rows]) for name, column in columns.items()}


def _score_row(version: str, score: str, ranking: Ranking) -> Row:
    return {
        "attack": version,
        "score": score,
        "attacked": int(ranking.hits[-1]),
        "clean": int(ranking.false_alarms[-1]),
        "auroc": ranking.auroc,
        "aupr": ranking.average_precision,
        "detected_at_5%": ranking.detection_rate(0.05),
    }


def _paper_row(version: str, change: np.ndarray) -> Row:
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
