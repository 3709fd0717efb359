"""The one still photo that a question is about."""

import mimetypes
from contextlib import suppress
from typing import Any

from PIL import Image

from bicam.errors import BicamError
from bicam.files import is_path
from bicam.images import Images, Preprocess, list_images
from bicam.images.batches import is_model_input

_WHITE = (255, 255, 255)
"""What transformers' processors lay a transparent photo on."""
_ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")
"""In other formats a second frame is a preview, a depth map or a page."""


def one_photo(image: Images, value_range: Any = None) -> tuple[Image.Image, str | None]:
    """The upright photo, and its path if it has one."""
    entries = list_images(image)
    if len(entries) != 1:
        raise BicamError(
            f"ask takes one image, not {len(entries)} images or a video's frames: ask about each "
            "in turn"
        )
    photo = entries[0].image
    source = str(photo) if is_path(photo) else None
    if is_model_input(photo):
        raise BicamError("ask takes a photo for the model's own processor, not a float tensor")
    if _is_video(photo):
        raise BicamError(f"{source or 'the image'} is a video, and ask takes one still image")
    reading = Preprocess(1, value_range=value_range, background=_WHITE)  # It reads at any size.
    return reading.read(photo), source


def _is_video(photo: Any) -> bool:
    if not is_path(photo):
        return getattr(photo, "format", None) in _ANIMATIONS and photo.is_animated
    if (mimetypes.guess_type(photo)[0] or "").startswith("video/"):
        return True
    # Reading the photo says what is wrong with such a file, and has its own limit on size.
    with (
        suppress(OSError, Image.DecompressionBombError),
        Image.open(photo, "r", _ANIMATIONS) as file,
    ):
        return _is_video(file)
    return False
