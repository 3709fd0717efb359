"""Resize, centre crop and normalise, in a form that can be stored and undone."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, final

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bicam.errors import BicamError, check_choice, check_count
from bicam.images.geometry import Box, Geometry
from bicam.images.pipelines import convert

INTERPOLATIONS = [mode.name.lower() for mode in Image.Resampling]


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
    """

    size: int | tuple[int, int]
    crop: int | tuple[int, int] | None = None
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    floor_crop: bool = False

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
        clean = {"size": size if np.ndim(self.size) else size[0], "crop": crop}
        for name, value in (clean | {"mean": mean, "std": std}).items():
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        size = self.size
        steps = [f"shorter side {size}" if isinstance(size, int) else f"resize {size[0]}x{size[1]}"]
        steps[0] += f" ({self.interpolation})"
        if self.crop:
            steps.append("centre crop {}x{}".format(*_pair("crop", self.crop)))
        for name, values in (("mean", self.mean), ("std", self.std)):
            steps.append(f"{name} " + " ".join(f"{value:.3g}" for value in values))
        return ", ".join(steps)

    @classmethod
    def convert(cls, source: Any) -> "Preprocess":
        """From a torchvision pipeline or preset, or a transformers image processor."""
        return source if isinstance(source, cls) else cls(**convert(source))

    def stored(self) -> dict[str, Any]:
        """As JSON values. Two that store the same give every photo the same input."""
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> "Preprocess":
        return cls(**fields)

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

    def resize(self, image: Image.Image) -> Image.Image:
        height, width = self.resized_size(image.height, image.width)
        if height * width > 50_000_000:
            raise BicamError(f"a {image.width} x {image.height} photo is too narrow to resize")
        image = image.convert("L") if len(self.mean) == 1 else image
        return image.resize((width, height), Image.Resampling[self.interpolation.upper()])

    def pixels(self, image: Image.Image) -> tuple[Tensor, Geometry]:
        """What the model looks at, as `[C, H, W]` bytes, and where that lies in the photo."""
        resized = self.resize(image)
        left, top, right, bottom = box = self.crop_box(resized.height, resized.width)
        down, across = image.height / resized.height, image.width / resized.width
        view = Box(top * down, left * across, (bottom - top) * down, (right - left) * across)
        array = np.atleast_3d(np.array(resized.crop(box)))
        pixels = torch.from_numpy(array).permute(2, 0, 1).contiguous()
        return pixels, Geometry((image.height, image.width), view)

    def normalise(self, pixels: Tensor) -> Tensor:
        """Bytes, or floats in [0, 1], to model input."""
        pixels = pixels if pixels.is_floating_point() else pixels / 255
        mean, std = pixels.new_tensor([self.mean, self.std])[..., None, None]
        return (pixels - mean) / std

    def restore(self, inputs: Tensor) -> Tensor:
        """Model input back to floats in [0, 1]."""
        mean, std = inputs.new_tensor([self.mean, self.std])[..., None, None]
        return torch.addcmul(mean, inputs, std)


def _per_channel(values: Any) -> tuple[float, ...]:
    return tuple(float(value) for value in np.atleast_1d(values))


def _pair(name: str, value: Any) -> tuple[int, int]:
    sides = tuple(value) if np.ndim(value) else (value, value)
    if len(sides) != 2:
        raise BicamError(f"{name} is one number or (height, width), not {value!r}")
    for side in sides:
        check_count(name, side)
    return int(sides[0]), int(sides[1])
