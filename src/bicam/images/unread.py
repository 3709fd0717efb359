"""A PIL image whose pixels are still in its file. Loading it could cut them to 8 bits."""

import copyreg
import io
import threading
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from PIL import Image
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile

_DEEP_FORMATS = (PngImageFile, TiffImageFile, PpmImageFile, Jpeg2KImageFile)
_one_at_a_time = threading.Lock()
"""A list may hold one image twice, and its file has one position."""


def unread_file(image: Any) -> bytes | None:
    """The file behind an opened image, if it may hold more than 8 bits and none has been read."""
    if not isinstance(image, _DEEP_FORMATS):
        return None
    with _one_at_a_time:
        if not image.tile or not image.fp or getattr(image, "n_frames", 1) != 1:
            return None
        image.fp.seek(0)
        return image.fp.read()


def pickling_unread_files() -> AbstractContextManager[Any]:
    """Meanwhile such an image is pickled and copied as its file, where Pillow would load it."""
    return mock.patch.dict(copyreg.dispatch_table, dict.fromkeys(_DEEP_FORMATS, _reduce))


def _reduce(image: Image.Image) -> Any:
    if content := unread_file(image):
        return Image.open, (io.BytesIO(content),)
    return image.__reduce_ex__(4)
