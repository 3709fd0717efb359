"""Resize, centre crop and normalise, in a form that can be stored and undone."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, final

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bicam.errors import BicamError, check_choice, check_count, failing_as
from bicam.files import is_path
from bicam.images import probes
from bicam.images.geometry import Box, Geometry
from bicam.images.pipelines import Pipeline, as_bytes
from bicam.images.reading import Colour, Photo, Raster, flatten, read_photo, read_picture

INTERPOLATIONS = [mode.name.lower() for mode in Image.Resampling]
STEPS = ("size", "crop", "interpolation", "mean", "std", "floor_crop")
MAX_INPUT_SIDE = 2048  # Model input has at most the pixels of such a square.
ALWAYS_PLAUSIBLE = 10  # As a magnitude of model input: `torch.randn` stays below it.
ROUNDED = 0.5  # The mean difference that rounding explains, in levels of 255.
_WHITE = (255, 255, 255)
_LUMA = (0.299, 0.587, 0.114)


class Applied(NamedTuple):
    """Model input, where it lies, and the whole photo in 8-bit RGB as the model saw it."""

    input: Tensor
    geometry: Geometry
    photo: Image.Image


@final
@dataclass(frozen=True)
class Preprocess:
    """How a photo becomes model input.

    Args:
        size: Resize the shorter side to this, or the photo to exactly `(height, width)`.
        crop: Then cut this size out of the centre.
        interpolation: A Pillow filter's name.
        mean, std: Per channel, on pixels in [0, 1]. One value each means greyscale input.
        floor_crop: Round an odd margin down, as transformers does, rather than to even.
        background: The RGB colour that transparent photos are laid on. By default their alpha
            is dropped, as `ImageFolder` does.
        pipeline: Set by `convert` for one that is run as it is. The fields above then describe it.
        value_range: The stored values that mean black and white, such as `(0, 4095)`.
    """

    size: int | tuple[int, int]
    crop: int | tuple[int, int] | None = None
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    floor_crop: bool = False
    background: Colour | None = field(default=None, kw_only=True)
    pipeline: Pipeline | None = field(default=None, kw_only=True)
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        mean, std = (_per_channel(values) for values in (self.mean, self.std))
        if len(mean) != len(std) or len(mean) not in (1, 3):
            raise BicamError("mean and std must both have one value (greyscale) or both three")
        if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
            raise BicamError(f"mean must be finite and std positive, not {mean} and {std}")
        check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        size = _pair("size", self.size)
        crop = None if self.crop is None else _pair("crop", self.crop)
        if crop and (crop[0] > size[0] or crop[1] > size[1]):
            raise BicamError(f"crop {self.crop} is larger than size {self.size}")
        clean: dict[str, Any] = {"size": size if np.ndim(self.size) else size[0], "crop": crop}
        clean |= {"background": _colour(self.background), "value_range": _range(self.value_range)}
        for name, value in (clean | {"mean": mean, "std": std}).items():
            object.__setattr__(self, name, value)
        if self.pipeline and self.pipeline.measured:
            for name, value in self.pipeline.measured.items():
                if getattr(self, name) != value:
                    raise BicamError(
                        f"cannot change {name}: the pipeline ({self.pipeline.name}) is run as it is"
                    )

    def __str__(self) -> str:
        parts = [f"{self.pipeline.name} (run as it is)"] if self.pipeline else []
        if not self.pipeline or self.pipeline.converts:
            parts.append(self._described())
        if self.value_range:
            parts.append("values {:g} to {:g}".format(*self.value_range))
        return ", ".join(parts)

    def _described(self) -> str:
        size = self.size
        steps = [f"shorter side {size}" if isinstance(size, int) else f"resize {size[0]}x{size[1]}"]
        steps[0] += f" ({self.interpolation})"
        if self.crop:
            steps.append("centre crop {}x{}".format(*_pair("crop", self.crop)))
        for name, values in (("mean", self.mean), ("std", self.std)):
            steps.append(f"{name} " + " ".join(f"{value:.3g}" for value in values))
        return ", ".join(steps)

    @classmethod
    def convert(cls, source: Any, value_range: tuple[float, float] | None = None) -> Preprocess:
        """From a pipeline, an image processor or any function of a photo, and true to it."""
        from bicam.images.converting import convert

        steps = source if isinstance(source, cls) else convert(source)
        return steps if value_range is None else replace(steps, value_range=value_range)

    def stored(self) -> dict[str, Any]:
        """As JSON values. Two that store the same give every photo the same input.

        A missing key has its meaning in version 1, where transparency is on white.
        """
        fields = {name: getattr(self, name) for name in STEPS}
        if self.background != _WHITE:
            fields["background"] = self.background
        if self.value_range:
            fields["value_range"] = self.value_range
        if self.pipeline:
            fields["pipeline"] = self.pipeline.stored() | {"samples": self._samples()}
        return json.loads(json.dumps(fields))

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Preprocess:
        """A pipeline is code and is not stored: what stands in for it refuses photos."""
        pipeline = Pipeline(None, fields["pipeline"]["name"]) if "pipeline" in fields else None
        return cls(**{"background": _WHITE, **fields, "pipeline": pipeline})

    def agrees_with(self, stored: dict[str, Any]) -> bool:
        """Whether opaque photos get the input that they got from `stored`, but for rounding.

        This outlasts another machine or library version, as equal `stored` values need not.
        """
        other = self.from_stored(stored)
        theirs = stored["pipeline"]["samples"] if other.pipeline else other._samples()
        ours = self._samples()
        if self.value_range != other.value_range or ours.keys() != theirs.keys():
            return False
        error = np.mean([np.abs(np.subtract(ours[key], theirs[key])) for key in ours])
        return bool(error * 255 * max(self.std) <= ROUNDED)

    def _samples(self) -> dict[str, list[float]]:
        """Some values of the input that two probe photos get, under the shapes of both."""
        samples = {}
        for photo in probes.photos()[:2]:
            inputs = self.input(photo)
            places = np.linspace(0, inputs.numel() - 1, 101).astype(int)
            values = inputs.flatten().numpy()[places].tolist()
            samples[f"{photo.size} to {list(inputs.shape)}"] = [round(v, 4) for v in values]
        return samples

    def read(self, photo: Photo) -> Image.Image:
        """The whole photo in 8-bit RGB, with this range of values and this background."""
        return read_photo(photo, self.value_range, self.background)

    def apply(self, photo: Photo) -> Applied:
        """Read a photo and make model input of it."""
        picture = read_picture(photo, self.value_range)
        try:
            return self._applied(picture)
        except BicamError as error:
            if not is_path(photo):
                raise
            raise BicamError(f"{photo}: {error}") from error

    def _applied(self, picture: Raster) -> Applied:
        image = flatten(picture.image, self.background)
        if picture.planes and not self.pipeline:
            pixels = torch.cat([self._resample(plane) for plane in picture.planes]).clamp(0, 1)
            if len(pixels) > len(self.mean):
                pixels = torch.tensordot(pixels.new_tensor([_LUMA]), pixels, 1)
            inputs = self.normalise(pixels)
        else:
            inputs = self.input(picture.image if self.pipeline and self.background else image)
        return Applied(inputs, self.geometry(image.height, image.width), image)

    def input(self, image: Image.Image) -> Tensor:
        """Model input of an image that `read` gave."""
        if not self.pipeline:
            return self.normalise(self._resample(image))
        side = max(_pair("size", self.size))  # It may resize the shorter side to this.
        _check_narrow(image, side**2 * max(image.size) / min(image.size))
        inputs = self.pipeline(image)
        _check_input_size(image, *inputs.shape[1:])
        return inputs

    def pixels(self, image: Image.Image) -> tuple[Tensor, Geometry]:
        """What the model looks at, as `[C, H, W]` bytes, and where that lies in the photo."""
        if self.pipeline:
            pixels = (self.restore(self.input(image)) * 255).round().clamp(0, 255).byte()
        else:
            pixels = self._resample(image)
        return pixels, self.geometry(image.height, image.width)

    def masks(self, regions: Image.Image, shape: tuple[int, int]) -> np.ndarray:
        """Masks of a photo, one a channel, moved onto its model input of this `shape`."""
        if not self.pipeline or self.pipeline.converts:
            alike = Preprocess(self.size, self.crop, "nearest", floor_crop=self.floor_crop)
            return alike._resample(regions).numpy() > 0
        corners = self.pipeline.view(regions.height, regions.width).corners
        return as_bytes(regions.transform(shape[::-1], Image.Transform.EXTENT, corners)).numpy() > 0

    def geometry(self, height: int, width: int) -> Geometry:
        """Where model input lies in a photo of this size."""
        if self.pipeline and not self.pipeline.converts:
            return Geometry((height, width), self.pipeline.view(height, width))
        rows, cols = self.resized_size(height, width)
        left, top, right, bottom = self.crop_box(rows, cols)
        down, across = height / rows, width / cols
        view = Box(top * down, left * across, (bottom - top) * down, (right - left) * across)
        return Geometry((height, width), view)

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size
        longer = int(self.size * max(height, width) / min(height, width))
        return (self.size, longer) if height <= width else (longer, self.size)

    def crop_box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Left, top, right and bottom of the crop in a resized photo."""
        rows, cols = _pair("crop", self.crop or (height, width))
        snap = math.floor if self.floor_crop else round
        top, left = snap((height - rows) / 2), snap((width - cols) / 2)
        return left, top, left + cols, top + rows

    def _resample(self, image: Image.Image) -> Tensor:
        height, width = self.resized_size(image.height, image.width)
        _check_input_size(image, *_pair("crop", self.crop or (height, width)))
        _check_narrow(image, height * width)
        image = image.convert("L") if len(self.mean) == 1 and image.mode != "F" else image
        resized = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return as_bytes(resized.crop(self.crop_box(height, width)))

    def normalise(self, pixels: Tensor) -> Tensor:
        """Bytes, or floats in [0, 1], to model input."""
        pixels = pixels if pixels.is_floating_point() else pixels / 255
        mean, std = pixels.new_tensor([self.mean, self.std])[..., None, None]
        return (pixels - mean) / std

    def restore(self, inputs: Tensor) -> Tensor:
        """Model input back to floats in [0, 1]."""
        mean, std = inputs.new_tensor([self.mean, self.std])[..., None, None]
        return torch.addcmul(mean, inputs, std)

    def check_input(self, inputs: Tensor) -> None:
        """Refuse a batch far outside what any photo gives. NaN and infinity are not judged."""
        reach = max(max(abs(m), abs(1 - m)) / s for m, s in zip(self.mean, self.std, strict=True))
        if max(ALWAYS_PLAUSIBLE, 4 * reach) < (largest := magnitude(inputs)) < math.inf:
            raise BicamError(
                f"a float tensor is model input, but its values reach {largest:.3g} and this "
                f"model's preprocessing gives at most {reach:.3g}: normalise it, or give the "
                "photo as uint8"
            )


def magnitude(inputs: Tensor) -> float:
    return inputs.detach().abs().max().item() if inputs.numel() else 0


def _check_input_size(image: Image.Image, height: int, width: int) -> None:
    if height * width > MAX_INPUT_SIDE**2:
        raise BicamError(
            f"a {image.width} x {image.height} photo gives model input of {width} x {height} "
            f"pixels, too many tokens: the limit is {MAX_INPUT_SIDE**2:,} pixels "
            f"({MAX_INPUT_SIDE} x {MAX_INPUT_SIDE}); preprocess with a crop or a smaller size"
        )


def _check_narrow(image: Image.Image, resized_pixels: float) -> None:
    if resized_pixels > 50_000_000:
        raise BicamError(f"a {image.width} x {image.height} photo is too narrow to resize")


def _colour(value: Any) -> Colour | None:
    if value is None:
        return None
    if np.shape(value) != (3,) or any(level not in range(256) for level in value):
        raise BicamError(f"background is (red, green, blue) from 0 to 255, not {value!r}")
    return int(value[0]), int(value[1]), int(value[2])


def _range(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    wrong = f"value_range is two finite numbers, the lower first, not {value!r}"
    with failing_as(wrong, TypeError, ValueError):
        low, high = np.asarray(value, float).tolist()
        if not -math.inf < low < high < math.inf:
            raise BicamError(wrong)
    return low, high


def _per_channel(values: Any) -> tuple[float, ...]:
    return tuple(float(value) for value in np.atleast_1d(values))


def _pair(name: str, value: Any) -> tuple[int, int]:
    sides = tuple(value) if np.ndim(value) else (value, value)
    if len(sides) != 2:
        raise BicamError(f"{name} is one number or (height, width), not {value!r}")
    for side in sides:
        check_count(name, side)
    return int(sides[0]), int(sides[1])
