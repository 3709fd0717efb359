"""`bicam explain` and `bicam view`."""

from collections import deque
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bicam import SAMPLE
from bicam.cli.options import AsJson, BatchSize, Methods, ModelFlags, OneMethod, with_model
from bicam.cli.output import progress_bar, say, say_json, say_model, say_skipped, status_after
from bicam.errors import BicamError
from bicam.files import check_output, unused_path

if TYPE_CHECKING:
    from bicam.evaluation import Check
    from bicam.explanation import Explanation

Photos = Annotated[
    list[Path] | None,
    Argument(metavar="[IMAGE]...", help="Files or folders. [default: the bundled sample]"),
]
MAX_PANELS = 100


@with_model
def explain(
    flags: ModelFlags,
    images: Photos = None,
    classes: Annotated[
        list[str] | None,
        Option(
            "--class",
            "-c",
            help="A class's name or index. Repeatable. [default: the predicted one]",
        ),
    ] = None,
    versus: Annotated[str | None, Option(help="Explain the difference to this class.")] = None,
    top: Annotated[int | None, Option(min=1, help="Explain the k most likely classes.")] = None,
    methods: Methods = None,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            help="A folder for one figure per image; or one .png, .jpg, .pdf, .svg or .safetensors "
            "file.",
        ),
    ] = Path(),
    check: Annotated[
        bool, Option("--check", help="Run the model without the red, the blue and random parts.")
    ] = False,
    batch_size: BatchSize = None,
    as_json: AsJson = False,
) -> int:
    """Draw what helps (red) and what hurts (blue) a class."""
    from bicam.drawing import figure_format, save_figure
    from bicam.explanation import Explanation, Question, explain_batch
    from bicam.explanation.plotting import plot
    from bicam.images import Batch, list_images
    from bicam.methods import DEFAULT, find_method, parse_method
    from bicam.models import REGRESSION

    if check:  # The metrics take a tenth of a second to import.
        from bicam.evaluation.check_figure import plot_checks
        from bicam.evaluation.checking import check_batch

    parsed = [parse_method(method) for method in methods or [DEFAULT]]
    skipped: list[str] = []
    paths = list_images(images or [SAMPLE], skipped)
    question = Question.of(1, None, classes[0] if classes == ["all"] else classes, top, versus)
    one_file = output.suffix[1:].isalpha() and not output.is_dir()
    saving = one_file and output.suffix.lower() == ".safetensors"
    if saving and len(parsed) > 1:
        raise BicamError("a .safetensors file holds one method")
    if one_file and not saving:
        figure_format(output)
        if len(paths) * len(classes or range(top or 1)) * len(parsed) > MAX_PANELS:
            raise BicamError(f"one figure holds at most {MAX_PANELS} maps: give -o a folder")
    read = [*(entry.image for entry in paths), flags.weights]
    kind = "explanation" if saving else "figure"
    check_output(output if one_file else unused_path(output, "bicam", ".png"), read, kind)
    model = flags.load()
    if not (classes or top or versus) and model.task != REGRESSION:
        if model.prompts:
            question = Question(top=5)
        elif not images and len(model.labels or ()) > 2:
            question = Question(top=2)  # The sample has two objects.

    limit = MAX_PANELS if classes != ["all"] else 12
    reports: list[dict[str, Any]] = []
    failures: list[str] = []
    to_draw: list[Check] = []

    def explained(batch: Batch) -> list[Explanation]:
        """One result per method. Each image is reported, and drawn if it gets its own figure."""
        asked = question.about([0] * len(batch.items))
        results = [explain_batch(model, batch, asked, *method) for method in parsed]
        checked = [check_batch(model, batch, result) for result in results if check]
        for number, item in enumerate(batch.items):
            each, path = [result[number] for result in results], output
            checks = [of_method[number] for of_method in checked]
            if not one_file:
                path = unused_path(output, f"{Path(item.source or '').stem[:80]}-bicam", ".png")
                save_figure(plot_checks(checks) if check else plot(each, limit), path)
            elif not saving:
                to_draw.extend(checks)
            reports.append(_report(each, checks, path, as_json))
        return results

    with progress_bar("explaining") as progress:
        batches = model.each_batch(
            explained,
            paths,
            batch_size=batch_size,
            memory=max(find_method(name).cost(given).memory for name, given in parsed),
            small=True,
            failures=failures,
            progress=progress,
        )
        if not one_file:
            deque(batches, maxlen=0)  # Nothing is kept.
        elif first := next(batches, None):
            results = chain([first], batches)
            if saving:
                Explanation.join((one for (one,) in results), len(paths)).save(output)
            elif check:
                deque(results, maxlen=0)  # Each batch adds its checks.
                save_figure(plot_checks(to_draw), output)
            else:
                joined = [
                    Explanation.join(parts, len(paths)) for parts in zip(*results, strict=True)
                ]
                save_figure(plot(joined, limit), output)

    task = reports[0]["task"] if reports else model.task
    if as_json:
        about = {"model": model.name, "task": task, "preprocessing": model.preprocess}
        say_json(about | {"images": reports, "failed": failures, "skipped": skipped})
    elif reports:
        say_model(model, task=task)
        for report in reports:
            _say_report(report, synonyms=not model.prompts)
    say_skipped(skipped, as_json)
    return status_after(failures)


def _report(
    results: list[Explanation], checks: list[Check], output: Path, in_full: bool
) -> dict[str, Any]:
    first = results[0]
    readout, shown = first.readout, first.readout.shown(first.logits)[0]
    number = "value" if readout.shows_values else "probability"

    def entry(index: int) -> dict[str, Any]:
        return {"class": index, "label": first.names[index], number: float(shown[index])}

    maps = [
        entry(index)
        | {
            "versus": None if result.versus is None else int(result.versus[0]),
            "versus_label": None if result.versus is None else first.names[int(result.versus[0])],
            "method": result.method,
            "settings": result.settings,
            "fast_path": result.fast_path,
            "pnr": pnr if result.signed else None,
            "values": result.values[0, column].tolist() if in_full else None,
        }
        | ({"check": _checked(checks[method], column)} if checks else {})
        for method, result in enumerate(results)
        for column, (index, pnr) in enumerate(
            zip(result.classes[0].tolist(), result.pnr[0].tolist(), strict=True)
        )
        if in_full or column < 12
    ]
    best = shown.topk(min(5, len(shown))).indices.tolist()
    if readout.shows_values:
        best = first.classes[0, :12].tolist()
    top = [*map(entry, best)]
    return {
        "image": first.sources[0],
        "task": first.task,
        "top": top,
        "maps": maps,
        "output": output,
    }


def _checked(check: Check, index: int) -> dict[str, Any]:
    names = ("before", "without_red", "without_blue", "without_random", "beats_random")
    found = {name: getattr(check, name)[0, index].item() for name in names}
    return found | {"verdict": check.verdict(0, index)}


def _say_report(report: dict[str, Any], synonyms: bool) -> None:
    from bicam import labels

    def short(name: str, width: int = 26) -> str:
        return labels.short(name, width) if synonyms else name

    say()
    say(report["image"])
    for entry in report["top"]:
        if "value" in entry:
            say(f"  {short(entry['label'], 40)} = {entry['value']:.4g}")
        else:
            say(f"  {entry['probability']:6.1%}  {short(entry['label'], 40)} ({entry['class']})")
    for entry in report["maps"]:
        versus = "" if entry["versus"] is None else f" versus {short(entry['versus_label'])}"
        pnr = "" if entry["pnr"] is None else f", PNR {entry['pnr']:.3g}"
        say(
            f"  explained {short(entry['label'])}{versus}: "
            f"{entry['method']}{' (fast path)' * entry['fast_path']}{pnr}"
        )
        if "check" in entry:
            say(f"    {entry['check']['verdict']}")
    say(f"  wrote {report['output']}")


@with_model
def view(
    flags: ModelFlags,
    images: Photos = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The HTML file. [default: report.html]")
    ] = None,
    method: OneMethod = "bicam+",
    batch_size: BatchSize = None,
) -> int:
    """Write an interactive report of every class's map."""
    from bicam.images import list_images
    from bicam.viewer import check_page, view

    skipped: list[str] = []
    paths = list_images(images or [SAMPLE], skipped)
    output = output or unused_path(Path(), "report", ".html")
    check_page(output)
    model = flags.load()
    failures: list[str] = []
    try:
        with progress_bar("explaining") as progress:
            report = view(
                model,
                paths,
                output,
                method=method,
                batch_size=batch_size,
                progress=progress,
                failures=failures,
            )
    finally:
        status = status_after(failures)
    say_model(model, task=report.task)
    say_skipped(skipped)
    say(f"wrote {output}")
    return status
