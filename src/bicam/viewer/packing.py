"""Explanations as the data that the page's scripts read."""

import base64
import io
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bicam import palette
from bicam.errors import printable
from bicam.explanation import Explanation
from bicam.labels import Labels
from bicam.methods import format_method
from bicam.models import MULTI_LABEL, ONE_OUTPUT, Readout


def pack_model(
    model: str, method: str, settings: Mapping[str, Any], readout: Readout
) -> dict[str, Any]:
    """What all of a page's photos share. The page's data is this, and `photos`."""
    return {
        "model": printable(model),
        "method": format_method(method, settings),
        "task": readout.task,
        "columns": "values" if readout.shows_values else "classes",
        "independent": readout.task == MULTI_LABEL,
        "count": 1 if readout.task == ONE_OUTPUT else len(readout.names),
        "names": readout.names,
        "short": distinct_names(readout.labels),
        "synonyms": readout.labels.synonyms,
        "palette": {key.lower(): value for key, value in vars(palette).items() if key.isupper()},
    }


def pack_photo(result: Explanation, readout: Readout, contrasts: np.ndarray) -> dict[str, Any]:
    """Each class's map, and its contrast with the first class, as two 12-bit numbers a patch."""
    classes = result.classes[0].numpy()
    kept = np.sort(np.unique(classes, return_index=True)[1])
    classes, values = classes[kept], np.stack([result.values[0].numpy(), contrasts], 1)[kept]
    scales = np.maximum(np.abs(values).max((2, 3)) / 2047, np.finfo(np.float32).tiny)
    levels = np.rint(values / scales[..., None, None]).astype(int) + 2048
    both = (levels[:, 0] | levels[:, 1] << 12).astype("<u4", order="C")
    logits = result.logits[0].numpy()
    ranks = 1 + np.searchsorted(np.sort(-logits), -logits[classes])
    geometry = result.geometry[0]
    return {
        "jpeg": pack_jpeg(result.photos[0]),
        "size": geometry.size,
        "grid": geometry.grid,
        "seen": geometry.seen,
        "shape": values.shape[2:],
        "classes": _encoded(classes.astype("<i4")),
        "ranks": _encoded(ranks.astype("<i4")),
        "chances": _encoded(readout.shown(result.logits)[0].numpy()[classes].astype("<f4")),
        "scales": _encoded(scales.astype("<f4")),
        "values": _encoded(both.view(np.uint8).reshape(-1, 4)[:, :3]),
    }


def pack_jpeg(pixels: np.ndarray) -> str:
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG", quality=88)
    return _encoded(jpeg.getvalue())


def pack_name(path: str) -> dict[str, str]:
    folder, slash, name = printable(path).rpartition("/")
    return {"folder": folder + slash, "name": name}


def distinct_names(labels: Labels) -> list[str]:
    """Each class's name, less only the synonyms that it does not need. Twins get their index."""

    def repeated(names: list[str]) -> list[bool]:
        counts = Counter(name.casefold() for name in names)
        return [counts[name.casefold()] > 1 for name in names]

    names = [labels.short(index) for index in range(len(labels.names))]
    for index, is_repeated in enumerate(repeated(names)):
        if is_repeated or names[index].endswith("…"):
            names[index] = labels.short(index, width=len(labels.names[index]))
    twins = repeated(names)
    return [f"{name} #{index}" if twins[index] else name for index, name in enumerate(names)]


def short_paths(paths: Sequence[str], among: Iterable[str] = ()) -> list[str]:
    """Enough of each path to find its file, and no more, since a page may be passed on.

    A relative path stays as it is. The others start at the last folder that holds them all, and
    all of `among` too.
    """
    folders = {os.path.dirname(path) for group in (paths, among) for path in group}
    levels = zip(*(Path(f).parts for f in folders if os.path.isabs(f)), strict=False)
    start = len(list(takewhile(lambda names: len(set(names)) == 1, levels))) - 1
    return [
        Path(*Path(path).parts[start:]).as_posix()
        if os.path.isabs(path) and start > 0
        else path.replace(os.sep, "/")
        for path in paths
    ]


def _encoded(content: np.ndarray | bytes) -> str:
    return base64.b64encode(content if isinstance(content, bytes) else content.tobytes()).decode()
