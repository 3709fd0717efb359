"""Changes that photos meet every day, and that a detector must let through."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from bicam.adversarial.attacking import as_image
from bicam.images import Inputs, Preprocess, as_bytes

CLEAN, NOISE, JPEG, BLUR = HARMLESS = ("clean", "noise", "jpeg", "blur")
NOISE_BUDGET, JPEG_QUALITY, BLUR_PIXELS = 8, 75, 1.0


def changed(kind: str, pixels: Tensor, seed: int) -> Tensor:
    """One image's `[channels, H, W]` bytes after one of the `HARMLESS` changes."""
    if kind == CLEAN:
        return pixels
    if kind == NOISE:
        noise = np.random.default_rng(seed).integers(-NOISE_BUDGET, NOISE_BUDGET + 1, pixels.shape)
        return (pixels + torch.from_numpy(noise)).clamp(0, 255).byte()
    change = _through_jpeg if kind == JPEG else _blurred
    pictures = [pixels] if len(pixels) == 3 else pixels.split(1)
    return torch.cat([as_bytes(change(as_image(picture))) for picture in pictures])


def changed_inputs(
    kind: str, inputs: Inputs, preprocess: Preprocess | None, seeds: Sequence[int]
) -> Inputs:
    """The same for model input."""
    found = []
    for image, seed in zip(inputs.pixels.float().cpu(), seeds, strict=True):
        black, white = _black_and_white(image, preprocess)
        level = (white - black).clamp(min=1e-20) / 255
        pixels = ((image - black) / level).round().clamp(0, 255).byte()
        found.append(image + level * (changed(kind, pixels, seed).float() - pixels))
    return inputs.showing(torch.stack(found))


def _black_and_white(image: Tensor, preprocess: Preprocess | None) -> tuple[Tensor, Tensor]:
    """As model input. Where the preprocessing is unknown, the image's extremes stand for them."""
    if preprocess is None or len(preprocess.mean) != len(image):
        return image.min(), image.max()
    return preprocess.normalise(torch.zeros(1)), preprocess.normalise(torch.ones(1))


def _through_jpeg(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return Image.open(buffer)


def _blurred(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(BLUR_PIXELS))
