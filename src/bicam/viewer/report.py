"""`bicam.view`: explain many classes of each photo, and pack them into the page."""

import base64
import html
import io
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, final

import numpy as np
from PIL import Image

from bicam import palette
from bicam.errors import BicamError, check_choice, check_count, failing_as, printable
from bicam.explanation import Explanation, Question, explain_batch, model_structure
from bicam.files import PathLike, check_output, save_output
from bicam.images import Batch, Extras, Images, Progress, list_images
from bicam.methods import DEFAULT, METHODS, find_method, parse_method
from bicam.models import MULTI_LABEL, ONE_OUTPUT, REGRESSION, Readout, Source, load
from bicam.tracing import Structure

MAX_PHOTOS = 1000
VALUES_PER_PHOTO, VALUES_PER_REPORT = 206_000, 10_000_000
"""A value takes 4 bytes on the page."""
SLOW_CLASSES = 20
"""How many classes to keep where each costs a backward pass."""


@final
@dataclass(frozen=True, repr=False)
class Report:
    """A self-contained page. It shows itself in a notebook."""

    html: str
    task: str | None = None

    def save(self, path: PathLike) -> None:
        save_output(path, "report", self.html.encode())

    def _repr_html_(self) -> str:
        return (
            f'<iframe srcdoc="{html.escape(self.html)}" sandbox="allow-scripts allow-downloads" '
            'title="bicam report" style="width:100%;height:780px;border:0"></iframe>'
        )


def check_page(path: PathLike, inputs: Iterable[Any] = ()) -> None:
    check_choice(f"the extension of {path}", Path(path).suffix.lower(), (".html", ".htm"))
    check_output(path, inputs, "report")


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
        names: What to call each image; by default its file's name or its number.
        inputs: The other arguments of the model's `forward`, with one row per image.
        batch_size: Images per pass.
        failures: A list in which to note unreadable images and go on, in place of an error.
    """
    name, settings = parse_method(method)
    if not find_method(name).cost(settings).linear:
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
    are_classes = any(isinstance(true, str) for true in truths) or set(truths) - {None} <= {0, 1}

    def packed(batch: Batch) -> tuple[Readout, list[dict[str, Any]]]:
        structure = model_structure(loaded, batch.inputs, name)
        readout, true = structure.readout, [truths[number] for number in batch.numbers]
        if readout.task == ONE_OUTPUT and truth is not None and are_classes:
            readout = Readout.of(1, MULTI_LABEL, loaded.labels)
        count, reason = (top, "as asked") if top else _affordable(structure, len(sources))
        question = _question(readout, count, true, target)
        result = explain_batch(loaded, batch, question, name, settings)
        versus_first = replace(question, versus=result.classes[:, 0].tolist())
        contrasts = explain_batch(loaded, batch, versus_first, name, settings).values.numpy()
        facts: list[dict[str, Any]] = [{"truth": index} for index in question.beside or ()] or [
            {"trueValue": _number(value)} for value in true
        ]
        photos = []
        for at, number in enumerate(batch.numbers):
            own = Path(result.sources[at] or f"image {number + 1}").name
            about = {"name": printable(own if names is None else str(names[number]))}
            about |= facts[at] | {"reason": reason}
            photos.append(about | _pack(result[at], readout, contrasts[at]))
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
    data = {
        "model": printable(loaded.name),
        "method": name,
        "task": readout.task,
        "showsValues": readout.shows_values,
        "count": 1 if readout.task == ONE_OUTPUT else len(readout.names),
        "names": readout.names,
        "short": [readout.labels.short(index) for index in range(len(readout.names))],
        "palette": {key.lower(): value for key, value in vars(palette).items() if key.isupper()},
        "photos": [photo for _, photos in batches for photo in photos],
    }
    report = Report(_page(data), readout.task)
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
    if not structure.fast:
        return SLOW_CLASSES, "because each class costs a backward pass here"
    cells = max(site.grid.size for site in structure.sites if site.is_read)
    values = min(VALUES_PER_PHOTO, VALUES_PER_REPORT // photos)
    return max(5, values // (cells + 8)), "to keep this file small"


def _encoded(content: np.ndarray | bytes) -> str:
    return base64.b64encode(content if isinstance(content, bytes) else content.tobytes()).decode()


def _pack(result: Explanation, readout: Readout, contrasts: np.ndarray) -> dict[str, Any]:
    """Each class's map, and its contrast with the top class, as two 12-bit numbers a patch."""
    classes = result.classes[0].numpy()
    kept = np.sort(np.unique(classes, return_index=True)[1])
    classes, values = classes[kept], np.stack([result.values[0].numpy(), contrasts], 1)[kept]
    scales = np.maximum(np.abs(values).max((2, 3)) / 2047, np.finfo(np.float32).tiny)
    levels = np.rint(values / scales[..., None, None]).astype(int) + 2048
    both = (levels[:, 0] | levels[:, 1] << 12).astype("<u4", order="C")
    jpeg, geometry = io.BytesIO(), result.geometry[0]
    Image.fromarray(result.photos[0]).save(jpeg, "JPEG", quality=88)
    return {
        "jpeg": _encoded(jpeg.getvalue()),
        "size": geometry.size,
        "grid": geometry.grid,
        "seen": geometry.seen,
        "shape": values.shape[2:],
        "classes": _encoded(classes.astype("<i4")),
        "chances": _encoded(readout.shown(result.logits)[0].numpy()[classes].astype("<f4")),
        "scales": _encoded(scales.astype("<f4")),
        "values": _encoded(both.view(np.uint8).reshape(-1, 4)[:, :3]),
    }


def _page(data: dict[str, Any]) -> str:
    page, style, *scripts = (
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "maps.js", "page.js")
    )
    page = page.replace("/*STYLE*/", style).replace("/*SCRIPT*/", "\n".join(scripts))
    # The data goes in last and holds no "<", so no label can end its element or become markup.
    return page.replace("/*DATA*/", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))
