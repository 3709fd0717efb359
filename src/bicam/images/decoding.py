"""A file's pixels through Pillow, with the bits and the declared depth that Pillow drops."""

import re
import struct
import sys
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
    layout = _layout(image)
    if image.format == "PPM" and (white := _netpbm_white(image)) > 255:
        return Decoded(Samples(_netpbm_values(image, file), white if white < 65535 else None))
    pixels, orientation = from_pillow(_loaded(image))
    if image.format == "JPEG2000" and (bits := _jpeg2000_bits(file)) > 8:
        return Decoded(
            _jpeg2000_samples(np.atleast_3d(np.asarray(image)), min(bits, 16)), orientation
        )
    if layout == "LA;16B":
        pixels = Samples(np.asarray(_loaded(_open(file, name, page), "RGBA")).view(">u2"))
    elif re.fullmatch("RGB[AX]?;16[BLN]", layout):
        # Pillow keeps each value's high byte. Read in the other byte order, it keeps the low one.
        order = sys.byteorder[0].upper() if layout[-1] == "N" else layout[-1]
        swapped = layout[:-1] + ("L" if order == "B" else "B")
        low = np.asarray(_loaded(_open(file, name, page), swapped))
        pixels = _keyed(np.asarray(image).astype(np.uint16) << 8 | low, image)
    if image.format == "PNG" and isinstance(pixels, Samples):
        pixels = pixels._replace(white=_png_white(file, pixels.values))
    return Decoded(pixels, orientation)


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


def _layout(image: Any) -> str:
    """What Pillow calls the raw mode: how the decoder's bytes are unpacked into pixels."""
    arguments = image.tile[0].args if image.format in ("PNG", "TIFF") else ""
    return arguments if isinstance(arguments, str) else arguments[0]


def _loaded(image: Any, layout: str | None = None) -> Any:
    if layout:
        image.tile = [
            tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))
            for tile in image.tile
        ]
    large = image.width * image.height > MAX_PIXELS // 4
    with _without_pillows_limit() if large else nullcontext():
        image.load()
    return image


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
        file.seek(start)
        length, kind, bits = struct.unpack(">I4sB", file.read(9))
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


def _jpeg2000_bits(file: IO[bytes]) -> int:
    """The first component's precision, from the SIZ segment that opens the codestream."""
    file.seek(0)
    content = file.read()
    return (content[content.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1


def _jpeg2000_samples(values: np.ndarray, bits: int) -> Samples:
    """Pillow shifts grey values up to 16 bits, and all others down to 8."""
    white = 2**bits - 1
    declared = white if bits < 16 else None
    if values.dtype != np.uint8:
        return Samples(values >> (16 - bits), declared)
    return Samples((values * (white / 255)).round().astype(np.uint16), declared, step=white // 255)
