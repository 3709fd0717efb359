"""`bicam audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from bicam.cli.datasets import Photos, say_classes
from bicam.cli.options import AsJson, BatchSize, ClassMap, ModelFlags, Ray, with_model
from bicam.cli.output import progress_bar, say, say_json, say_model, say_reused, status_after

if TYPE_CHECKING:
    from bicam.auditing import Finding

_PRINTED = 3


@with_model
def audit(
    flags: ModelFlags,
    source: Photos,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="For the page and the stored work.")
    ],
    class_map: ClassMap = None,
    truth: Annotated[
        bool, Option(help="Take true classes from folder names or the label column.")
    ] = True,
    batch_size: BatchSize = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> int:
    """Find what a model relies on across a dataset, test it, and write one page."""
    from bicam.auditing import audit

    model = flags.load()
    with progress_bar("auditing") as progress:
        result = audit(
            model,
            source,
            output,
            class_map=class_map,
            truth=truth,
            batch_size=batch_size,
            ray=ray,
            progress=progress,
        )
    run, summary, findings = result.scan, result.summary(), result.findings
    total = summary["images"] + len(summary["failed"])
    say_model(model, as_json, run.settings["task"])
    say_reused(f"{run.reused} of {total} rows", run.skipped, as_json)
    if as_json:
        about = {"reused": run.reused, "skipped": run.skipped, "written": [result.page]}
        say_json(summary | about | {"findings": [_record(finding) for finding in findings]})
        return status_after(summary["failed"])
    say(f"{summary['images']} images, {len(summary['failed'])} unreadable")
    if truth:
        say_classes(summary, bool(model.labels))
    if result.too_small:
        say(f"classes with too few photos to search: {len(result.too_small)}")
    confirmed = [finding for finding in findings if finding.confirmed]
    say(f"confirmed findings, the most suspicious first: {len(confirmed)}")
    for rank, finding in enumerate(confirmed[:_PRINTED], 1):
        say(f"  {rank}. {finding.label}")
        for sentence in finding.sentences:
            say(f"     {sentence}")
    if doubtful := len(findings) - len(confirmed):
        say(f"not confirmed, as they did not clearly beat random parts: {doubtful}")
    if confirmed:
        say("only a person can judge whether a pattern is legitimate: look at its crops")
    say(f"wrote {result.page}")
    return status_after(summary["failed"])


def _record(finding: Finding) -> dict[str, Any]:
    fields = {name: value for name, value in vars(finding).items() if name != "masks"}
    examples = [example._asdict() for example in finding.examples]
    return fields | {"confirmed": finding.confirmed, "examples": examples}
