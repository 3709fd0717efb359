"""Made-up photos that show what a pipeline does."""

import numpy as np
from PIL import Image

# Height and width: wide, tall, small and a sliver.
SIZES = ((173, 251), (293, 199), (23, 37), (19, 229))
LARGE = (347, 491)  # Enough to measure the size that a photo is resized to, to the pixel.


def noise(height: int, width: int, low: int = 0, high: int = 255, bands: int = 3) -> Image.Image:
    """Any other filter or offset changes it visibly."""
    values = np.random.default_rng(0).integers(low, high, (height, width, bands), np.uint8, True)
    return Image.fromarray(values)


def blobs(height: int, width: int, across: int) -> Image.Image:
    """Smooth and grey, so that it stays recognisable under any filter and change of tone."""
    coarse = noise(across, across, 40, 215).getchannel(0)
    return coarse.resize((width, height), Image.Resampling.BICUBIC).convert("RGB")


def framed(image: Image.Image) -> list[Image.Image]:
    """On uneven margins, which a pipeline that crops to the content would cut off."""
    width, height = image.size
    inner = width // 4, height // 5, width * 7 // 8, height * 7 // 8
    canvases = [Image.new("RGB", image.size, colour) for colour in ("black", "white")]
    for canvas in canvases:
        canvas.paste(image.crop(inner), inner)
    return canvases


def cut_out(hidden: int) -> Image.Image:
    """Transparent below its top third, with this grey stored there."""
    height, width = SIZES[0]
    image = noise(height, width).convert("RGBA")
    image.paste((hidden, hidden, hidden, 0), (0, height // 3, width, height))
    return image


def photos() -> list[Image.Image]:
    """The tall one is dull, which shows a pipeline that stretches contrast."""
    wide, tall, *others = SIZES
    return [noise(*wide), noise(*tall, 70, 150), *(noise(*size) for size in others)]
