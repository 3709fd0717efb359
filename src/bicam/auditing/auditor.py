"""`bicam.audit`."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from bicam.auditing import gathering, trials
from bicam.auditing.findings import Audit
from bicam.auditing.gathering import Gathering
from bicam.auditing.kept import KeptPatches, ScannedPhoto, read_kept
from bicam.auditing.page import page_of
from bicam.auditing.patterns import is_enough, patterns_by_class
from bicam.auditing.ranking import Suspect, suspects_among, tested
from bicam.auditing.sources import as_files
from bicam.auditing.tokens import Space, tokens_of
from bicam.auditing.verdicts import Verdicts
from bicam.datasets import ClassMap
from bicam.errors import BicamError
from bicam.files import PathLike, owning
from bicam.images import Extras, Images, Progress, class_names_of, rows_of
from bicam.methods import DEFAULT
from bicam.models import Source, identity, load
from bicam.runs import Task, digest, outside, run, shard_paths, task_rows
from bicam.runs.cluster import connected
from bicam.scanning import ScanPlan, plan_scan
from bicam.viewer import check_page
from bicam.viewer.packing import distinct_names

PAGE = "audit.html"
_USUAL_PHOTOS = 32
"""How many photos show what is usual."""


def audit(
    model: Source,
    source: Images,
    output: PathLike,
    *,
    class_map: ClassMap = None,
    truth: bool = True,
    inputs: Extras | None = None,
    batch_size: int | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
) -> Audit:
    """Find the patterns that each class relies on, test them, and write `output/audit.html`.

        bicam.audit(model, "val/", "audit/").findings[0]

    The arguments are those of `scan`. A repeated call gives what a fresh one would, and explains
    only the photos that are new or have changed. `progress` counts photos, and then the trials of
    each round.
    """
    folder = Path(output)
    if shard_paths(folder):
        raise BicamError(f"{folder} holds another kind of run: give another folder")
    check_page(folder / PAGE)
    loaded, source = as_files(load(model), source)

    def planned(model: Source) -> ScanPlan:
        arguments = DEFAULT, class_map, truth, inputs, batch_size
        return plan_scan(model, source, folder / "scan", *arguments, needs_classes="an audit")

    plan, classes = planned(loaded), class_names_of(source) or ()
    if not (loaded.labels or class_map) and truth and len(classes) == len(plan.readout.names):
        plan = planned(load(loaded, labels=classes))  # Their numbers are the model's.
    if len(plan.readout.names) < 2:
        raise BicamError("an audit needs at least two classes: give more prompts")
    verdicts = Verdicts(plan.readout, bool(plan.job.model.prompts))
    job = Gathering(**vars(plan.job), verdicts=verdicts)
    settings = plan.settings | {"evidence_version": gathering.VERSION}
    plan = replace(plan, job=job, settings=settings, skipped=outside(folder, plan.skipped))
    names = distinct_names(plan.readout.labels)
    with owning(folder), connected(ray, job.model.device) if ray else nullcontext():
        scanned = plan.run(ray, progress)
        photos, by_class = read_kept(plan, verdicts)
        if not photos:
            raise BicamError(f"every image failed; {scanned.summary()['failed'][0]}")
        findings = [
            suspect.finding(names[suspect.pattern.target], len(by_class[suspect.pattern.target]))
            for suspect in _suspects(plan, job, photos, by_class, ray, progress)
        ]
        findings.sort(key=lambda finding: (not finding.confirmed, -finding.suspicion))
        too_small = [names[target] for target, own in by_class.items() if not is_enough(own)]
        page_of(findings, scanned, job.model.name, plan.readout, len(too_small)).save(folder / PAGE)
    return Audit(findings, scanned, folder / PAGE, too_small)


def _suspects(
    plan: ScanPlan,
    job: Gathering,
    photos: Sequence[ScannedPhoto],
    by_class: Mapping[int, Sequence[KeptPatches]],
    ray: str | None,
    progress: Progress | None,
) -> list[Suspect]:
    """With the results of their trials."""
    usual = list({photo.content: photo for photo in photos}.values())[:_USUAL_PHOTOS]
    testing = trials.Testing(job, _space(job, usual))
    settings = {
        "job": "audit trials",
        "trials_version": trials.VERSION,
        **{name: plan.settings[name] for name in identity.FIELDS},
        "usual": digest([photo.digest for photo in usual]),
    }

    def rows(name: str, tasks: list[Task]) -> list[dict[str, Any]]:
        place = Path(plan.output).with_name("trials") / name
        if failed := run(place, testing, tasks, settings, ray=ray, progress=progress).failed:
            raise BicamError(f"a pattern could not be tested: {failed[0]}")
        return task_rows(place, tasks)

    patterns = patterns_by_class(by_class, testing.space)
    return tested(suspects_among(patterns), photos, by_class, rows)


def _space(job: Gathering, photos: Sequence[ScannedPhoto]) -> Space:
    numbers = [photo.number for photo in photos]
    batches = job.model.each_batch(
        lambda batch: tokens_of(job.model, batch.inputs).values,
        [job.entries[number] for number in numbers],
        inputs=rows_of(job.extras, numbers),
        batch_size=job.batch_size,
    )
    return Space.fit([tokens for batch in batches for tokens in batch])
