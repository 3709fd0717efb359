"""`bicam.view`: explain many classes of each photo, and pack them into the page."""

import base64
import html
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, final

import numpy as np
from PIL import Image

from bicam import palette
from bicam.errors import BicamError, check_choice, check_count, printable
from bicam.explanation import Explanation, Question, explain_batch, model_layout
from bicam.files import PathLike, check_output, save_output
from bicam.images import Images, batches, list_images
from bicam.labels import short
from bicam.methods import DEFAULT, METHODS, parse_method
from bicam.models import Source, load
from bicam.tracing import Layout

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

    def save(self, path: PathLike) -> None:
        save_output(path, "report", self.html.encode())

    def _repr_html_(self) -> str:
        return (
            f'<iframe srcdoc="{html.escape(self.html)}" sandbox="allow-scripts allow-downloads" '
            'title="bicam report" style="width:100%;height:780px;border:0"></iframe>'
        )


def check_page(path: PathLike, inputs: Sequence[Any] = ()) -> None:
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
    progress: Callable[[int, int], None] | None = None,
    failures: list[str] | None = None,
) -> Report:
    """Make a page on which any class's map, and any two classes' contrast, is one click away.

    Args:
        output: Where to save it, if anywhere.
        method: "bicam+" or "bicam", with any settings, as in "bicam:layers=4".
        top: How many of the most likely classes to keep. By default all that fit.
        truth: Each image's true class. A mistake opens as its prediction against that class.
        failures: A list in which to note unreadable images and go on, in place of an error.
    """
    name, settings = parse_method(method)
    check_choice("the report's method", name, [m.name for m in METHODS.values() if m.linear])
    if settings.get("thorough"):
        raise BicamError("the report needs contrasts that add up, and thorough maps do not")
    if top is not None:
        check_count("top", top)
    sources = list_images(images)
    if len(sources) > MAX_PHOTOS:
        raise BicamError(
            f"a report holds at most {MAX_PHOTOS} photos, not {len(sources)}: use scan"
        )
    if truth is not None and (len(truth) != len(sources) or failures is not None):
        raise BicamError("truth needs one class per image, and cannot be combined with failures")
    if output is not None:
        check_page(output, sources)
    loaded = load(model)

    photos: list[dict[str, Any]] = []
    for batch in batches(
        sources, loaded.require_preprocess, lambda x: loaded.batch_size(x, 4), failures=failures
    ):
        layout = model_layout(loaded, batch.inputs[0], name)
        labels = loaded.class_names(layout.classes)
        given = [None] * len(sources) if truth is None else truth
        true = [
            t if t is None else labels.find(t) for t in given[len(photos) :][: len(batch.items)]
        ]
        count, reason = (top, "as asked") if top else _affordable(layout, len(sources))
        question = Question(top=count, beside=true)
        result = explain_batch(loaded, batch, question, name, settings)
        question = replace(question, versus=result.classes[:, 0].tolist())
        contrasts = explain_batch(loaded, batch, question, name, settings).values.numpy()
        for i, contrast in enumerate(contrasts):
            photos.append(
                _pack(result[i], contrast, len(photos)) | {"truth": true[i], "reason": reason}
            )
        if progress:
            progress(len(photos), len(sources))
    if not photos:
        raise BicamError("none of the images could be read")
    data = {
        "model": printable(loaded.name),
        "method": name,
        "task": loaded.task,
        "names": labels.names,
        "short": [short(label) for label in labels.names],
        "palette": {key.lower(): value for key, value in vars(palette).items() if key.isupper()},
        "photos": photos,
    }
    report = Report(_page(data))
    if output is not None:
        report.save(output)
    return report


def _affordable(layout: Layout, photos: int) -> tuple[int, str]:
    if not layout.fast:
        return SLOW_CLASSES, "because each class costs a backward pass here"
    rows, cols = layout.places[0].grid
    values = min(VALUES_PER_PHOTO, VALUES_PER_REPORT // photos)
    return max(5, values // (rows * cols + 8)), "to keep this file small"


def _encoded(content: np.ndarray | bytes) -> str:
    return base64.b64encode(content if isinstance(content, bytes) else content.tobytes()).decode()


def _pack(result: Explanation, contrasts: np.ndarray, number: int) -> dict[str, Any]:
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
        "name": printable(Path(result.sources[0] or f"image {number + 1}").name),
        "jpeg": _encoded(jpeg.getvalue()),
        "size": geometry.size,
        "grid": geometry.grid,
        "seen": geometry.seen,
        "shape": values.shape[2:],
        "classes": _encoded(classes.astype("<i4")),
        "chances": _encoded(result.probabilities[0].numpy()[classes].astype("<f4")),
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
