"""What is drawn of a scan: each class's mean map, and what lies under a row's maps."""

import heapq
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from bicam.errors import BicamError
from bicam.images import (
    Geometry,
    Photo,
    Preprocess,
    for_display,
    is_model_input,
    read_photo,
    small_copy,
)
from bicam.labels import Labels
from bicam.scanning.summary import Rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MeanMaps = dict[int, tuple[np.ndarray, int]]
"""Per class, its mean map and its number of images."""


def mean_maps(rows: Rows) -> MeanMaps:
    totals: dict[int, Any] = defaultdict(float)
    counts: Counter[int] = Counter()
    shapes = set()
    for row in rows("true_class", "predicted_class", "map", "true_map"):
        index = row["predicted_class"] if row["true_class"] is None else row["true_class"]
        values = np.array(row["true_map"] or row["map"], np.float32)
        shapes.add(values.shape)
        if len(shapes) > 1:
            raise BicamError("mean maps need maps of one size: preprocess with a crop")
        totals[index] += values / (np.abs(values).mean() or 1)
        counts[index] += 1
    return {index: (totals[index] / count, count) for index, count in sorted(counts.items())}


def draw_mean_maps(
    means: MeanMaps, labels: Labels, limit: int, *, signed: bool, of_values: bool
) -> Figure:
    """Those of the `limit` largest classes, on one scale."""
    from bicam.drawing import Panel, Row, draw_maps

    shown = sorted(heapq.nlargest(limit, means, key=lambda index: means[index][1]))
    scale = max(float(np.abs(means[index][0]).max()) for index in shown) or 1.0
    shape = means[shown[0]][0].shape
    whole, panels = Geometry.whole(*shape), []
    for index in shown:
        values, count = means[index]
        title, caption = labels.short(index), f"mean of {count} images"
        panels.append(Panel(values, whole, title, caption, signed, scale, of_values))
    note = f"The {limit} largest of {len(means)} classes." if len(means) > limit else ""
    return draw_maps([Row(grey(shape), "", panels)], note, photos=False)


def as_seen(image: Photo, stored: dict[str, Any] | None) -> tuple[tuple[int, ...], np.ndarray]:
    """The image's size, and a small copy as the model saw it under `stored` preprocessing."""
    steps = Preprocess.from_stored(stored) if stored else None
    if is_model_input(image):
        return tuple(image.shape[1:]), for_display(image[None], steps)[0]
    photo = steps.read(image) if steps else read_photo(image)
    return photo.size[::-1], small_copy(photo)


def grey(shape: tuple[int, ...]) -> np.ndarray:
    """Stands in for a photo of this shape."""
    height, width = (max(1, round(224 * side / max(shape))) for side in shape)
    return np.full((height, width, 3), 245, np.uint8)
