"""The paper's PNR experiment, and the detector beside simpler scores."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, final

from bicam.adversarial.attacking import KINDS
from bicam.adversarial.detector import Detector
from bicam.adversarial.harmless import CLEAN, HARMLESS, NOISE
from bicam.adversarial.jobs import VERSION, PhotoVersion, ScreeningJob, VersionJob, split_attack
from bicam.adversarial.tables import (
    ByVersion,
    Rankings,
    Row,
    Rows,
    flagged_table,
    paper_table,
    rankings_of,
    score_table,
)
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
    run,
    shard_paths,
    storable,
    task_rows,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@final
@dataclass(frozen=True)
class Benchmark:
    tables: dict[str, Rows]
    rankings: Rankings
    failed: list[str]
    reused: int
    """How many rows the folder held already, of the `total`: one per version of a photo."""
    total: int
    skipped: list[str]
    """The dataset's files that are not images."""

    def plot(self) -> Figure:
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


@dataclass
class _Runs:
    """A benchmark's two runs: the photos' versions in `folder`, and their scores inside it."""

    folder: PathLike
    job: VersionJob
    truths: dict[Path, tuple[int, ...]]
    progress: Callable[[int, int], None] | None

    def __post_init__(self) -> None:
        model = self.job.model
        self.paths = {storable(str(path)): path for path in self.truths}
        self.settings = {"trials": VERSION, **identify(model).fields}
        self.settings |= {"task": model.task, "seed": self.job.seed}
        self.outcomes: list[Outcome] = []

    def make(self, versions: Sequence[str], photos: Sequence[str]) -> ByVersion:
        items = [self._item(version, photo) for version in versions for photo in photos]
        facts = {"job": "attack", **method_facts("bicam", {})}
        return self._run(self.folder, self.job, items, facts)

    def screen(self, detector: Detector, clean: Rows, successes: ByVersion) -> ByVersion:
        job = ScreeningJob(self.job.model, detector, self.job.seed, self.job.batch_size)
        items = [self._item(version, row["path"]) for version in HARMLESS for row in clean]
        with _as_files(self.folder, [row for rows in successes.values() for row in rows]) as files:
            items += [self._item(row["version"], row["path"], file) for row, file in files]
            facts = {"job": "screen", "detector": detector.digest()}
            return self._run(Path(self.folder, "detector"), job, items, facts)

    def _item(self, version: str, photo: str, attacked: Path | None = None) -> PhotoVersion:
        path = self.paths[photo]
        return PhotoVersion(version, path, self.truths[path], attacked)

    def _run(self, folder: PathLike, job: Job, items: list[PhotoVersion], facts: Row) -> ByVersion:
        tasks = [item.task() for item in items]
        self.outcomes.append(run(folder, job, tasks, self.settings | facts, progress=self.progress))
        found: ByVersion = defaultdict(list)
        for row in task_rows(folder, tasks, [name for name in job.schema.names if name != "png"]):
            found[row["version"]].append(row)
        return found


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
    job = VersionJob(loaded, len(labels.names), seed, batch_size or loaded.batch_size(blank, 2))
    runs = _Runs(output, job, truths, progress)

    harmless = runs.make([CLEAN, NOISE], [*runs.paths])
    clean = harmless[CLEAN]
    if not (victims := [row["path"] for row in clean if not row["wrong"]][:limit]):
        raise BicamError(f"none of the chosen photos of {dataset} is classified correctly")
    attacked = runs.make(attacks, victims)
    fooled = {attack: [row for row in attacked[attack] if row["wrong"]] for attack in attacks}
    successes = {attack: rows for attack, rows in fooled.items() if rows}
    screened = runs.screen(detector, clean, successes) if detector else {}

    rankings = rankings_of(clean, successes, screened)
    tables = {
        "attacks": [
            {"attack": attack, "tried": len(victims), "succeeded": len(rows)}
            for attack, rows in fooled.items()
        ],
        "change in PNR, which needs the clean copy": paper_table(
            clean, successes | {NOISE: harmless[NOISE]}
        ),
    }
    if rankings:
        tables["scores of one image"] = score_table(rankings)
    if detector:
        tables["flagged at the detector's threshold"] = flagged_table(screened, detector.threshold)
    return Benchmark(
        tables,
        rankings,
        failed=sorted({error for outcome in runs.outcomes for error in outcome.failed}),
        reused=sum(outcome.reused for outcome in runs.outcomes),
        total=sum(outcome.total for outcome in runs.outcomes),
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
