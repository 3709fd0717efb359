"""From a user's pipeline to a `Preprocess`, by measuring what it does to probe photos."""

import random
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bicam.errors import BicamError
from bicam.images import probes
from bicam.images.locating import by_ramps, choose_locator
from bicam.images.pipelines import (
    INSTEAD,
    Pipeline,
    as_bytes,
    as_floats,
    library_of,
    name_of,
    steps_of,
)
from bicam.images.preprocess import ALWAYS_PLAUSIBLE, ROUNDED, STEPS, Preprocess, magnitude
from bicam.images.reading import Colour

SAME = 0.001  # The mean difference that float arithmetic explains, in levels of 255.
_FILTERS = ("bicubic", "bilinear", "lanczos", "nearest", "box", "hamming")


class Observed(NamedTuple):
    photo: Image.Image
    output: Tensor


def convert(source: Any) -> Preprocess:
    """A library's steps give way to a `Preprocess` that gives the same pixels. The user's own
    code always runs, since no probe can show all that it does.
    """
    pipeline = _runnable(getattr(source, "image_processor", source))
    trials = _trials(pipeline, probes.photos())
    _check_repeatable(pipeline, trials[0])
    shapes = {tuple(trial.output.shape[1:]) for trial in trials}
    shape: Any = trials[0].output.shape[1:]
    mean, std = _normalisation(pipeline, trials[0])
    rough = Preprocess(shape if len(shapes) == 1 else min(shape), mean=mean, std=std)
    rough = replace(rough, background=_background(pipeline, rough))
    if rough.background:
        trials += _trials(pipeline, [probes.noise(*probes.SIZES[2], bands=4)])
    own_code = not all(map(library_of, steps_of(pipeline.source)))
    if own_code:
        trials += _trials(pipeline, probes.framed(trials[0].photo))
    plain, error = _nearest_plain(pipeline, rough, trials)
    # Libraries break the ties of "nearest" differently, and only at some sizes.
    if error <= SAME and not own_code and plain.interpolation != "nearest":
        return plain
    measured = {name: getattr(plain, name) for name in STEPS}
    pipeline = replace(pipeline, measured=measured, converts=error <= ROUNDED)
    if not pipeline.converts:
        pipeline = replace(pipeline, locate=choose_locator(pipeline, min(shape)))
    return replace(plain, pipeline=pipeline)


def _difference(steps: Preprocess, trials: list[Observed]) -> float:
    """The largest mean difference from a trial, in levels; infinite if any pixel is far off."""
    worst = 0.0
    for photo, output in trials:
        own = steps.apply(photo).input
        if own.shape != output.shape:
            return np.inf
        levels = (own - output).abs_().mul_(255 * torch.tensor(steps.std)[:, None, None])
        if not levels.max() < 3.5:
            return np.inf
        worst = max(worst, levels.mean().item())
    return worst


def _runnable(source: Any) -> Pipeline:
    """Find out whether it takes a PIL image, a tensor of bytes or one of floats."""
    if not callable(source):
        raise BicamError(f"cannot use {type(source).__name__} as preprocess: {INSTEAD}")
    on_images = Pipeline(source, ", ".join(map(name_of, steps_of(source))))
    on_bytes, on_floats = (replace(on_images, feed=feed) for feed in (as_bytes, as_floats))

    def reach(pipeline: Pipeline) -> float | None:
        with suppress(BicamError):
            return magnitude(pipeline(probes.noise(*probes.SIZES[0])))
        return None

    if reach(on_images) is not None:
        return on_images
    from_bytes, from_floats = reach(on_bytes), reach(on_floats)
    if from_bytes is None:
        return on_images if from_floats is None else on_floats  # Running it says what is wrong.
    if from_floats is not None and from_bytes > max(ALWAYS_PLAUSIBLE, 2 * from_floats):
        raise BicamError(
            f"cannot tell whether the pipeline ({on_images.name}) takes values up to 1 or up to "
            "255: start it with ToTensor() or PILToTensor()"
        )
    return on_bytes


def _trials(pipeline: Pipeline, photos: list[Image.Image]) -> list[Observed]:
    """A pipeline may refuse odd photos, such as very small ones, but not the first."""
    trials = [Observed(photos[0], pipeline(photos[0]))]
    for photo in photos[1:]:
        with suppress(BicamError):
            trials.append(Observed(photo, pipeline(photo)))
    return trials


def _check_repeatable(pipeline: Pipeline, trial: Observed) -> None:
    """Drawing random numbers is only a suspicion: `RandomEqualize(p=1)` always does the same."""

    def generators() -> Any:
        legacy: Any = np.random.get_state()
        return random.getstate(), torch.get_rng_state().tolist(), legacy[1].tolist(), legacy[2]

    def repeats() -> bool:
        again = pipeline(trial.photo)
        return again.shape == trial.output.shape and torch.equal(again, trial.output)

    if not trial.output.isfinite().all():
        raise BicamError("preprocess gives NaN or infinity")
    steps, before = steps_of(pipeline.source), generators()
    chances = [step.p for step in steps if isinstance(getattr(step, "p", None), float)]
    steady = repeats() and not any(0 < chance < 1 for chance in chances)
    if not steady or (generators() != before and not all(repeats() for _ in range(100))):
        names = [name_of(step) for step in steps if "Rand" in name_of(step)]
        raise BicamError(
            f"the pipeline is random ({', '.join(names) or pipeline.name}), so a photo has no one "
            "prediction: give the pipeline that you evaluate with"
        )


def _normalisation(pipeline: Pipeline, trial: Observed) -> tuple[Any, Any]:
    """The mean and std that give its black and white or, if it adapts to the photo, its range."""
    flat = [pipeline(Image.new("RGB", trial.photo.size, name)) for name in ("black", "white")]
    for outputs in (flat, [trial.output]):
        values = np.hstack([output.flatten(1).numpy() for output in outputs])
        low, high = values.min(1).astype(float), values.max(1).astype(float)
        if np.isfinite(high - low).all() and (high - low > 1e-3).all():
            mean, std = -low / (high - low), 1 / (high - low)
            return [float(f"{v:.6g}") + 0.0 for v in mean], [float(f"{v:.6g}") for v in std]
    raise BicamError(
        "preprocess gives almost the same values whatever the photo: it gets photos in 8-bit RGB, "
        "so leave the scaling of deeper ones to value_range"
    )


def _background(pipeline: Pipeline, rough: Preprocess) -> Colour | None:
    """What it shows where a photo is transparent; None if that is the colour stored there.

    The steps of torchvision and timm get photos from a loader that has dropped the alpha.
    """
    if all(library_of(step) not in (None, "transformers") for step in steps_of(pipeline.source)):
        return None
    with suppress(BicamError):
        dark, light = (pipeline(probes.cut_out(hidden)) for hidden in (0, 255))
        if len(dark) == len(rough.mean) and torch.equal(dark, light):
            centre = rough.restore(dark)[:, dark.shape[1] // 2, dark.shape[2] // 2]
            red, green, blue = (centre * 255).round().clamp(0, 255).int().expand(3).tolist()
            return red, green, blue
    return None


def _nearest_plain(
    pipeline: Pipeline, rough: Preprocess, trials: list[Observed]
) -> tuple[Preprocess, float]:
    """The resize and centre crop that it amounts to, and their `_difference`; or else `rough`."""
    rows, cols = pipeline(probes.noise(*probes.LARGE)).shape[1:]
    tall, wide = probes.LARGE
    if view := by_ramps(pipeline, tall, wide):
        height, width = round(rows * tall / view.height), round(cols * wide / view.width)
        crop = None if isinstance(rough.size, int) else rough.size
        with suppress(BicamError):  # Padding looks like a crop that is larger than the size.
            if abs(width - height * wide / tall) < 1.5:
                guess = replace(rough, size=height, crop=crop)
                trials = _trials(pipeline, [_awkward(guess)]) + trials
            else:
                size = height, width
                guess = replace(rough, size=size, crop=None if crop == size else crop)
            for name, floor in product(_FILTERS, (False, True) if guess.crop else (False,)):
                plain = replace(guess, interpolation=name, floor_crop=floor)
                if (error := _difference(plain, trials)) <= ROUNDED:
                    return plain, error
    return rough, np.inf


def _awkward(steps: Preprocess) -> Image.Image:
    """A photo whose longer side and margin both come out differently under other rounding."""
    height = 101
    for width in range(height + 1, 4 * height):
        rows, cols = steps.resized_size(height, width)
        left, _, right, _ = steps.crop_box(rows, cols)
        odd_margin = not steps.crop or (cols - (right - left)) % 4 == 3
        if odd_margin and rows * width / height % 1 > 0.5:
            break
    return probes.noise(height, width)
