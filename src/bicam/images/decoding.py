"""A file's pixels: through Pillow, or by value where they have more than 8 bits."""

import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from bicam.errors import BicamError
from bicam.files import PathLike
from bicam.images.levels import Samples

MAX_PIXELS = 250_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF", "AVIF", "PPM", "JPEG2000")
_PNG_DEPTH = 24  # The byte that holds it.

register_heif_opener()
_limit_lock = threading.Lock()


class Decoded(NamedTuple):
    """An 8-bit image or deeper samples, as stored, and the EXIF orientation to apply."""

    pixels: Image.Image | Samples
    orientation: Any = 1


class Header(NamedTuple):
    """A file's height and width as stored, and its EXIF orientation."""

    shape: tuple[int, int]
    orientation: Any


def check_size(width: int, height: int, name: PathLike) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise BicamError(
            f"{name} is {width} x {height} pixels; "
            f"an image has from one pixel to {MAX_PIXELS // 10**6} megapixels"
        )


def decode(file: IO[bytes], name: PathLike, page: int = 0) -> Decoded:
    image = _open(file, name, page)
    if samples := _deep_samples(image, file):
        return Decoded(samples, _orientation(image))
    large = image.width * image.height > MAX_PIXELS // 4
    with _without_pillows_limit() if large else nullcontext():
        image.load()
    return from_pillow(image)


def header(file: IO[bytes], name: PathLike) -> Header:
    image = _open(file, name, 0)
    return Header((image.height, image.width), _orientation(image))


def from_pillow(image: Image.Image) -> Decoded:
    image.load()
    deep = image.mode.startswith(("I", "F"))
    pixels = _keyed(np.atleast_3d(np.asarray(image)), image) if deep else image
    return Decoded(pixels, _orientation(image))


def _orientation(image: Image.Image) -> Any:
    with suppress(Exception):  # Damaged EXIF data fails in many ways, and the pixels are sound.
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Pillow's limit is a global below ours, so it is lifted as briefly as possible."""
    with _limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _open(file: IO[bytes], name: PathLike, page: int) -> Any:
    Image.init()
    with _without_pillows_limit():
        image = Image.open(file, formats=[kind for kind in FORMATS if kind in Image.OPEN])
        if page:
            image.seek(page)
    check_size(*image.size, name)
    return image


def _deep_samples(image: Any, file: IO[bytes]) -> Samples | None:
    """The stored values of a file of more than 8 bits, which Pillow would shift or cut to 8."""
    if image.format == "PPM" and (white := _netpbm_white(image)) > 255:
        return Samples(_netpbm_values(image, file), white if white < 65535 else None)
    if image.format == "PNG" and _read(file, _PNG_DEPTH, 1)[0] == 16:
        from imagecodecs import png_decode

        values = np.atleast_3d(png_decode(_read(file)))
        return Samples(values, _png_white(file, values))
    if image.format == "JPEG2000" and (bits := _jpeg2000_bits(_read(file))) > 8:
        from imagecodecs import jpeg2k_decode

        values = np.atleast_3d(jpeg2k_decode(_read(file)))
        return Samples(values, 2**bits - 1 if bits < 16 and values.dtype.kind == "u" else None)
    return None


def _read(file: IO[bytes], start: int = 0, length: int = -1) -> bytes:
    file.seek(start)
    return file.read(length)


def _keyed(values: np.ndarray, image: Image.Image) -> Samples:
    """With an alpha channel, where the file marks one colour as transparent."""
    if (key := image.info.get("transparency")) is None:
        return Samples(values)
    opaque = (values != key).any(2, keepdims=True) * np.iinfo(values.dtype).max
    return Samples(np.dstack([values, opaque.astype(values.dtype)]))


def _png_white(file: IO[bytes], values: np.ndarray) -> int | None:
    """By the sBIT chunk. The standard scales such values up to 16 bits; not every writer does."""
    start = 8
    while True:
        length, kind, bits = struct.unpack(">I4sB", _read(file, start, 9))
        if kind == b"IDAT":
            return None
        if kind == b"sBIT" and 0 < bits < 16:
            return 2**bits - 1 if values[..., 0].max() < 2**bits else 65535
        start += length + 12


def _netpbm_white(image: Any) -> int:
    tile = image.tile[0]
    if tile.codec_name == "raw" or image.mode == "1":
        return 65535 if image.mode == "I" else 255
    return tile.args[-1]


def _netpbm_values(image: Any, file: IO[bytes]) -> np.ndarray:
    shape = image.height, image.width, len(image.getbands())
    file.seek(image.tile[0].offset)
    if image.tile[0].codec_name == "ppm_plain":
        values = np.array(re.sub(b"#.*", b"", file.read()).split()).astype(np.uint16)
    else:
        values = np.frombuffer(file.read(2 * int(np.prod(shape))), ">u2")
    return values.reshape(shape)


def _jpeg2000_bits(content: bytes) -> int:
    """The first component's precision, from the SIZ segment that opens the codestream."""
    return (content[content.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1
