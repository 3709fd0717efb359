"""Measuring where a pipeline's output lies in the photo."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from bicam.errors import BicamError
from bicam.images import probes
from bicam.images.geometry import Box

Run = Callable[[Image.Image], Tensor]
Locator = Callable[[Run, int, int], Box | None]


def by_ramps(run: Run, height: int, width: int) -> Box | None:
    """Brightness encodes the position. Exact, where the pipeline only scales brightness."""
    return read_ramps([_grey(run, levels) for levels in ramps(height, width)], height, width)


def ramps(height: int, width: int) -> Iterator[np.ndarray]:
    """The grey levels of four photos: black, white, a falling ramp and a rising one.

    The ramps run diagonally, so that their rounding to 8 bits averages out along both axes.
    """
    down, across = ((np.arange(n, dtype=np.float32) + 0.5) / n for n in (height, width))
    for level in (0, 255):
        yield np.full((height, width), level, np.uint8)
    for y in (down, 1 - down):
        yield (np.add.outer(y, across) * 127.5).round().astype(np.uint8)


def read_ramps(outputs: Sequence[np.ndarray], height: int, width: int) -> Box | None:
    """The part of the photo that a pipeline shows, from what it made of the `ramps`."""
    black, white, *slopes = outputs
    span = white - black
    inside = np.abs(span) > 0.99 * np.abs(span).max()  # Padding is the same in both.
    if not inside.any():
        return None
    rows, cols = _middle(inside.any(1)), _middle(inside.any(0))
    cells = np.ix_(rows, cols)
    falling, rising = ((slope - black)[cells] / span[cells] for slope in slopes)
    if min(len(rows), len(cols)) < 2 or not np.isfinite(falling + rising).all():
        return None
    ys, xs = (falling - rising + 0.5).mean(1), (falling + rising - 0.5).mean(0)
    return _box((rows + 0.5, ys * height), (cols + 0.5, xs * width), span.shape)


def by_edges(run: Run, height: int, width: int) -> Box | None:
    """A central rectangle's edges stay where they are under any change of tone.

    It shrinks until they are in view, and no further, since edges far apart measure best.
    """
    tall, wide = 0.6 * height, 0.6 * width
    largest = 0.6 * min(height, width)  # That a centre crop of a long photo is likely to hold.
    for _ in range(6):
        top, left = round((height - tall) / 2), round((width - wide) / 2)
        pattern = np.zeros((height, width), np.uint8)
        pattern[top : height - top, left : width - left] = 255
        contrast = _grey(run, pattern) - _grey(run, 255 - pattern)
        row, col = (side // 2 for side in contrast.shape)
        rows, cols = _crossings(contrast[:, col]), _crossings(contrast[row])
        if len(rows) == len(cols) == 2:
            return _box((rows, [top, height - top]), (cols, [left, width - left]), contrast.shape)
        tall = tall if len(rows) == 2 else min(0.75 * tall, largest)
        wide = wide if len(cols) == 2 else min(0.75 * wide, largest)
    return None


def choose_locator(run: Run, side: int) -> Locator:
    """The one whose views show what the pipeline gives, in an output of this shorter side."""
    across = min(max(side // 8, 9), 28)  # Fine enough to outlast a filter that keeps only detail.
    wide, tall = (probes.blobs(*size, across) for size in probes.SIZES[:2])
    scores: dict[Locator, float] = {}
    for locate in (by_ramps, by_edges):
        scores[locate] = min(_likeness(run, locate, photo) for photo in (wide, tall))
        if scores[locate] > 0.995:
            break
    best = max(scores, key=lambda locate: scores[locate])
    if scores[best] < 0.9:
        cause = "flips, turns or warps the photo, or changes it beyond recognition"
    elif any(_likeness(run, best, photo) < 0.5 for photo in probes.framed(wide)):
        cause = "crops by the photo's content"
    else:
        return best
    raise BicamError(
        f"the pipeline {cause}, so a map cannot be drawn on it: take that step out and apply it "
        "to the photos, or give tensors that you have preprocessed"
    )


def _grey(run: Run, levels: np.ndarray) -> np.ndarray:
    return run(Image.fromarray(levels.astype(np.uint8)).convert("RGB")).numpy().mean(0)


def _middle(inside: np.ndarray) -> np.ndarray:
    """Without the ends, where a resizing filter runs out of photo."""
    indices = np.flatnonzero(inside)
    margin = len(indices) // 8
    return indices[margin : len(indices) - margin]


def _crossings(profile: np.ndarray) -> np.ndarray:
    """Where the sign changes, between pixels. Padding is zero, and has no sign."""
    known = np.flatnonzero(np.abs(profile) > 1e-6)
    changes = np.flatnonzero(profile[known[:-1]] * profile[known[1:]] < 0)
    before, after = known[changes], known[changes + 1]
    return before + 0.5 + (after - before) * profile[before] / (profile[before] - profile[after])


def _box(down: tuple, across: tuple, shape: tuple[int, ...]) -> Box | None:
    """From positions in the output and in the photo that correspond, along each axis."""
    (tall, top), (wide, left) = (np.polyfit(x, y, 1).tolist() for x, y in (down, across))
    return Box(top, left, tall * shape[0], wide * shape[1]) if min(tall, wide) > 1e-6 else None


def _likeness(run: Run, locate: Locator, photo: Image.Image) -> float:
    """The correlation of the output with the part of the photo that it is said to show."""
    if (view := locate(run, photo.height, photo.width)) is None:
        return 0
    output = run(photo).numpy().mean(0)
    part = photo.convert("LA").transform(
        output.shape[::-1], Image.Transform.EXTENT, view.corners, Image.Resampling.BILINEAR
    )
    grey, alpha = np.asarray(part).transpose(2, 0, 1)
    both = np.stack([grey, output])[:, alpha == 255]
    return abs(np.corrcoef(both)[0, 1]) if both.size and both.std(1).min() > 0 else 0
