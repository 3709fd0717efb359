"""`bicam explain`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from bicam import SAMPLE
from bicam.cli.destinations import EXPLANATION, FIGURE, check_folder, checked_kind, named_after
from bicam.cli.options import AsJson, BatchSize, Methods, ModelFlags, with_model
from bicam.cli.output import (
    progress_bar,
    say_beside,
    say_json,
    say_model,
    say_skipped,
    status_after,
)
from bicam.cli.summaries import Summary, say_summary, summary_of
from bicam.errors import BicamError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from bicam.evaluation import Check
    from bicam.explanation import Explanation, Question
    from bicam.images import Batch
    from bicam.models import Model

PhotosOrSample = Annotated[
    list[Path] | None,
    Argument(metavar="[IMAGE]...", help="Files or folders. [default: the bundled sample]"),
]
Checking = Annotated[
    bool, Option("--check", help="Run the model without the red, the blue and random parts.")
]
MAX_PANELS = 100
_FOLDER = "folder"


class _Explained(NamedTuple):
    """One photo's result for each method, and with `--check` their checks."""

    results: list[Explanation]
    checks: list[Check]


@with_model
def explain(
    flags: ModelFlags,
    images: PhotosOrSample = None,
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
    check: Checking = False,
    batch_size: BatchSize = None,
    as_json: AsJson = False,
) -> int:
    """Draw what helps (red) and what hurts (blue) a class."""
    from bicam.explanation import Question
    from bicam.explanation.plotting import LIMIT
    from bicam.images import list_images
    from bicam.methods import DEFAULT, find_method, parse_method

    parsed = [parse_method(method) for method in methods or [DEFAULT]]
    skipped: list[str] = []
    paths = list_images(images or [SAMPLE], skipped)
    question = Question.of(1, None, "all" if classes == ["all"] else classes, top, versus)
    kind = _kind_of(output, [*(entry.image for entry in paths), flags.weights])
    if kind == EXPLANATION and len(parsed) > 1:
        raise BicamError("a .safetensors file holds one method")
    per_method = len(classes) if classes else top or 1
    if kind == FIGURE and len(paths) * per_method * len(parsed) > MAX_PANELS:
        raise BicamError(f"one figure holds at most {MAX_PANELS} maps: give -o a folder")
    model = _with_named_prompts(flags.load(), question, as_json)
    if not (classes or top or versus):
        question = _usual_question(model, is_sample=not images)

    summaries: list[Summary] = []
    failures: list[str] = []

    def note(photo: _Explained, path: Path) -> None:
        summaries.append(summary_of(photo.results, photo.checks, path, in_full=as_json))

    with progress_bar("explaining") as progress:
        batches = model.each_batch(
            partial(_explain_each, model, question, parsed, check),
            paths,
            batch_size=batch_size,
            memory=max(find_method(name).cost(given).memory for name, given in parsed),
            small=True,
            failures=failures,
            progress=progress,
        )
        photos = chain.from_iterable(batches)
        if kind == EXPLANATION:
            _save(photos, len(paths), output, note)
        else:
            _draw(photos, LIMIT if classes == ["all"] else MAX_PANELS, output, kind, note)

    task = summaries[0]["task"] if summaries else model.task
    if as_json:
        about = {"model": model.name, "task": task, "preprocessing": model.preprocess}
        say_json(about | {"images": summaries, "failed": failures, "skipped": skipped})
    elif summaries:
        say_model(model, task=task)
        for summary in summaries:
            say_summary(summary, synonyms=not model.prompts)
    say_skipped(skipped, as_json)
    return status_after(failures)


def _kind_of(output: Path, inputs: list[Any]) -> str:
    if output.suffix[1:].isalpha() and not output.is_dir():
        return checked_kind(output, inputs, [EXPLANATION])
    check_folder(output)
    return _FOLDER


def _with_named_prompts(model: Model, question: Question, as_json: bool) -> Model:
    """A text that `--class` or `--versus` names, and that is no prompt yet, becomes one."""
    from bicam.labels import Labels
    from bicam.models import load

    if not model.prompts or model.labels != model.prompts:  # Names from --labels are no texts.
        return model
    known = Labels(model.prompts, synonyms=False)
    classes = question.classes if isinstance(question.classes, list) else []
    named = dict.fromkeys([*classes, *(question.versus or [])])
    new = [text for text in named if not (known.matches(text) or text.strip().isdecimal())]
    if not new:
        return model
    say_beside([f"added the prompt {text!r}" for text in new], as_json)
    return load(model, prompts=[*model.prompts, *new])


def _usual_question(model: Model, is_sample: bool) -> Question:
    from bicam.explanation import Question
    from bicam.models import REGRESSION

    if model.prompts:
        return Question(top=5)
    if is_sample and model.task != REGRESSION and len(model.labels or ()) > 2:
        return Question(top=2)  # The sample has two objects.
    return Question()


def _explain_each(
    model: Model,
    question: Question,
    methods: Sequence[tuple[str, dict[str, Any]]],
    check: bool,
    batch: Batch,
) -> list[_Explained]:
    from bicam.explanation import explain_batch

    asked = question.about([0] * len(batch.items))
    results = [explain_batch(model, batch, asked, *method) for method in methods]
    checks = []
    if check:
        from bicam.evaluation.checking import check_batch  # It takes a tenth of a second.

        checks = [check_batch(model, batch, result) for result in results]
    return [
        _Explained([result[at] for result in results], [of_method[at] for of_method in checks])
        for at in range(len(batch.items))
    ]


def _save(
    photos: Iterable[_Explained], most: int, path: Path, note: Callable[[_Explained, Path], None]
) -> None:
    """All in one file. They are joined as they come, so that the maps are never held twice."""
    from bicam.explanation import Explanation

    def results() -> Iterator[Explanation]:
        for photo in photos:
            note(photo, path)
            yield photo.results[0]

    rest = results()
    if first := next(rest, None):
        Explanation.join(chain([first], rest), most).save(path)


def _draw(
    photos: Iterable[_Explained],
    limit: int,
    output: Path,
    kind: str,
    note: Callable[[_Explained, Path], None],
) -> None:
    """Each in its own figure in a folder, or all in one."""
    from bicam.drawing import save_figure

    if kind == _FOLDER:
        for photo in photos:
            path = named_after(photo.results[0].sources[0], output)
            save_figure(_figure([photo], limit), path)
            note(photo, path)
    elif every := list(photos):
        save_figure(_figure(every, limit), output)
        for photo in every:
            note(photo, output)


def _figure(photos: list[_Explained], limit: int) -> Figure:
    from bicam.explanation import Explanation
    from bicam.explanation.plotting import plot

    if checks := [check for photo in photos for check in photo.checks]:
        from bicam.evaluation.check_figure import plot_checks

        return plot_checks(checks)
    by_method = zip(*(photo.results for photo in photos), strict=True)
    return plot([Explanation.join(parts, len(photos)) for parts in by_method], limit)
