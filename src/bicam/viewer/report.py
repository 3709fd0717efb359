"""`bicam.view`: explain many classes of each photo, and pack them into the page."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bicam.errors import BicamError, check_count, failing_as
from bicam.explanation import Question, explain_batch, model_structure
from bicam.files import PathLike
from bicam.images import Batch, Extras, Images, Progress, list_images
from bicam.methods import DEFAULT, METHODS, find_method, parse_method
from bicam.methods.bicam import WINDOW
from bicam.models import MULTI_LABEL, ONE_OUTPUT, REGRESSION, Readout, Source, load
from bicam.tracing import Structure
from bicam.viewer.packing import pack_model, pack_name, pack_photo, short_paths
from bicam.viewer.page import CLASS_LIST, VIEWER, Report, assemble, check_page

MAX_PHOTOS = 1000
VALUES_PER_PHOTO, VALUES_PER_REPORT = 206_000, 10_000_000
"""A value takes 4 bytes on the page."""
SLOW_CLASSES = 20
"""How many classes to keep where all of them would take too long."""
SLOW_CELLS, SLOW_PHOTOS = 256, 20
"""Off the fast path, all classes cost a pass for each cell: they are kept up to these counts."""
_SLOW = "because each class costs a backward pass here"


def view(
    model: Source,
    images: Images,
    output: PathLike | None = None,
    *,
    method: str = DEFAULT,
    top: int | None = None,
    truth: Sequence[Any] | None = None,
    target: Any = None,
    names: Sequence[str] | None = None,
    inputs: Extras | None = None,
    batch_size: int | None = None,
    progress: Progress | None = None,
    failures: list[str] | None = None,
) -> Report:
    """Make a page on which any class's map, and any two classes' contrast, is one click away.

    Args:
        output: Where to save it, if anywhere.
        method: "bicam+" or "bicam", with any settings, as in "bicam:layers=4".
        top: How many of the most likely classes to keep. By default all that fit.
        truth: Each image's true class. A mistake opens as its prediction against that class.
            For a regression, each image's true value.
        target: The value that a regression's page opens on, and that `truth` is for.
        names: What to call each image; by default its file's path or its number.
        inputs: The other arguments of the model's `forward`, with one row per image.
        batch_size: Images per pass.
        failures: A list in which to note unreadable images and go on, in place of an error.
    """
    name, settings = parse_method(method)
    chosen = find_method(name)
    if not chosen.cost(settings).linear:
        linear = " and ".join(m.name for m in METHODS.values() if m.cost({}).linear)
        raise BicamError(
            f"the report's method must give contrasts that add up, as {linear} do; not {method!r}"
        )
    if top is not None:
        check_count("top", top)
    sources = list_images(images)
    if len(sources) > MAX_PHOTOS:
        raise BicamError(
            f"a report holds at most {MAX_PHOTOS} photos, not {len(sources)}: use scan"
        )
    if truth is not None and (len(truth) != len(sources) or failures is not None):
        raise BicamError("truth needs one class per image, and cannot be combined with failures")
    if names is not None and len(names) != len(sources):
        raise BicamError(f"there are {len(names)} names for {len(sources)} images")
    if output is not None:
        check_page(output, (entry.image for entry in sources))
    loaded = load(model)
    truths = [None] * len(sources) if truth is None else [_plain(true) for true in truth]

    def packed(batch: Batch) -> tuple[Readout, list[dict[str, Any]]]:
        structure = model_structure(loaded, batch.inputs, name)
        readout, true = structure.readout, [truths[number] for number in batch.numbers]
        if readout.task == ONE_OUTPUT and truth is not None and _are_classes(truths):
            readout = Readout.of(1, MULTI_LABEL, loaded.labels)
        if top:
            count, reason = top, "as asked"
        elif chosen.maps_pixels(structure, loaded.module.modules(), chosen.settings(settings)):
            count, reason = SLOW_CLASSES, _SLOW
        else:
            count, reason = _affordable(structure, len(sources))
        question = replace(_question(readout, count, true, target), with_contrasts=True)
        both = explain_batch(loaded, batch, question, name, settings)
        maps, differences = both.values.chunk(2, dim=1)
        result, contrasts = replace(both, values=maps), differences.numpy()
        facts: list[dict[str, Any]]
        if question.beside:
            facts = [{"truth": index} for index in question.beside]
        else:
            facts = [{"trueValue": _number(value)} for value in true]
        photos = []
        for at, number in enumerate(batch.numbers):
            own = result.sources[at] or f"image {number + 1}"
            about = {"name": own if names is None else str(names[number]), "reason": reason}
            photos.append(about | facts[at] | pack_photo(result[at], readout, contrasts[at]))
        return readout, photos

    batches = list(
        loaded.each_batch(
            packed,
            sources,
            inputs=inputs,
            batch_size=batch_size,
            memory=4,
            small=True,
            failures=failures,
            progress=progress,
        )
    )
    if not batches:
        raise BicamError("none of the images could be read")
    readout = batches[0][0]
    photos = [photo for _, packed_photos in batches for photo in packed_photos]
    paths = [photo["name"] for photo in photos]
    for photo, path in zip(photos, short_paths(paths) if names is None else paths, strict=True):
        photo |= pack_name(path)
    data = pack_model(loaded.name, name, settings, readout) | {"photos": photos}
    report = Report(assemble([*VIEWER, *CLASS_LIST, "report.js"], data), readout.task)
    if output is not None:
        report.save(output)
    return report


def _plain(true: Any) -> Any:
    """A number in place of a tensor, and None in place of NaN."""
    with failing_as("truth needs one class or one value per image", ValueError, RuntimeError):
        true = true.item() if hasattr(true, "item") else true
    if not isinstance(true, str | int | float | None):
        raise BicamError(f"truth needs one class or one value per image, not {true!r}")
    if isinstance(true, float) and true.is_integer():  # As BCE's targets are stored.
        return int(true)
    return None if isinstance(true, float) and not math.isfinite(true) else true


def _are_classes(truths: list[Any]) -> bool:
    """Whether a lone output's truths are names, or only 0 and 1."""
    return any(isinstance(true, str) for true in truths) or set(truths) <= {0, 1, None}


def _number(true: Any) -> float | None:
    if isinstance(true, str):
        raise BicamError(f"the true value {true!r} is text, and not a number")
    return true


def _question(readout: Readout, count: int, truths: list[Any], target: Any) -> Question:
    """Which `count` columns the page holds. It opens on the first."""
    if readout.task == ONE_OUTPUT:
        return Question(classes=[1])
    if readout.task == REGRESSION:
        first = readout.labels.find(target or 0)
        return Question(classes=[*dict.fromkeys([first, *range(len(readout.names))])][:count])
    if target is not None:
        raise BicamError("target chooses among a regression's outputs, and this model has classes")
    true_classes = [None if true is None else readout.labels.find(true) for true in truths]
    return Question(top=count, beside=true_classes)


def _affordable(structure: Structure, photos: int) -> tuple[int, str]:
    """How many classes a page keeps of each photo, and why no more."""
    cells = max(site.grid.size for site in structure.last_share(WINDOW) if site.is_read)
    if not structure.fast and (cells > SLOW_CELLS or photos > SLOW_PHOTOS):
        return SLOW_CLASSES, _SLOW
    values = min(VALUES_PER_PHOTO, VALUES_PER_REPORT // photos)
    return max(5, values // (cells + 8)), "to keep this file small"
