"""Anything that holds a photo, as an upright image."""

import io
import os
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from bicam.errors import BicamError, failing_as
from bicam.files import PathLike, is_path
from bicam.images.decoding import Decoded, Header, check_size, decode, from_pillow, header
from bicam.images.levels import Samples, ValueRange, brightness, fits_bytes, opacity
from bicam.images.tiff import decode_tiff, is_tiff, tiff_header
from bicam.images.unread import unread_file

Photo = PathLike | Image.Image | np.ndarray | torch.Tensor
Colour = tuple[int, int, int]

SMALL_SIDE = 448
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp tif tiff bmp gif heic heif avif ppm pgm jp2".split()  # noqa: SIM905
)
_TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Raster(NamedTuple):
    """An upright photo in 8-bit RGB or RGBA.

    An opaque one of more than 8 bits also has `planes`: each channel as floats from 0 to 1.
    """

    image: Image.Image
    planes: tuple[Image.Image, ...] = ()


def find_images(folder: PathLike, skipped: list[str] | None = None) -> list[Path]:
    """Every image file below a folder, sorted. Links are followed and hidden names left out.

    Other files are noted in `skipped`, as "PATH: reason". A dangling link with an image's name
    is returned instead, so that reading it fails by name.
    """
    found: list[Path] = []

    def walk(here: Path, above: frozenset[Path]) -> None:
        if (real := here.resolve()) in above:
            return
        for entry in sorted(os.scandir(here), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            dangling = entry.is_symlink() and not os.path.exists(entry)
            if not dangling and entry.is_dir():
                walk(here / entry.name, above | {real})
            elif os.path.splitext(entry.name)[1].lower() in SUFFIXES:
                found.append(here / entry.name)
            elif skipped is not None:
                reason = "a link that leads nowhere" if dangling else "not named as an image"
                skipped.append(f"{here / entry.name}: {reason}")

    with failing_as(f"cannot list {folder}", OSError):
        walk(Path(folder), frozenset())
    return found


def read_photo(
    photo: Photo, value_range: ValueRange | None = None, background: Colour | None = None
) -> Image.Image:
    """In 8-bit RGB. To read a photo for a model, call its `Preprocess.read`."""
    return flatten(read_picture(photo, value_range).image, background)


def read_picture(photo: Photo, value_range: ValueRange | None) -> Raster:
    name = photo if is_path(photo) else getattr(photo, "filename", "") or "the image"
    with failing_as(f"cannot read {name}"):
        pixels, orientation = _decode(photo, value_range, name)
        if isinstance(pixels, Image.Image):
            mode = "RGBA" if pixels.has_transparency_data else "RGB"
            pixels = pixels if pixels.mode == mode else pixels.convert(mode)
            if fits_bytes(value_range):
                pixels = Samples(np.asarray(pixels))
        picture = (
            _scaled(pixels, value_range, name) if isinstance(pixels, Samples) else Raster(pixels)
        )
    planes = tuple(upright(plane, orientation) for plane in picture.planes)
    return Raster(upright(picture.image, orientation), planes)


def read_header(path: PathLike) -> Header:
    with failing_as(f"cannot read {path}"), open(path, "rb") as file:
        return (tiff_header if is_tiff(file) else header)(file, path)


def upright(image: Image.Image, orientation: Any) -> Image.Image:
    if orientation not in _TURNS:
        return image
    turned = image.transpose(_TURNS[orientation])
    turned.info = {}  # Or reading it again would turn it again.
    return turned


def flatten(image: Image.Image, background: Colour | None) -> Image.Image:
    """RGBA laid on a background or, with none, just without its alpha."""
    if image.mode == "RGB":
        return image
    if background:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image.convert("RGB")


def small_copy(image: Image.Image) -> np.ndarray:
    """The photo as `[H, W, 3]` bytes, no larger than a figure needs."""
    scale = min(1.0, SMALL_SIDE / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return np.array(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2))


def _decode(photo: Photo, value_range: ValueRange | None, name: PathLike) -> Decoded:
    if is_path(photo):
        with open(photo, "rb") as file:
            return _decode_file(file, name)
    if isinstance(photo, Image.Image):
        check_size(*photo.size, name)
        if content := unread_file(photo):
            return _decode_file(io.BytesIO(content), name)
        return from_pillow(photo)
    if isinstance(photo, torch.Tensor | np.ndarray):
        return Decoded(_from_array(photo, value_range))
    raise BicamError(f"an image is a path, a PIL image, an array or a tensor; not {type(photo)}")


def _decode_file(file: IO[bytes], name: PathLike) -> Decoded:
    try:
        return decode_tiff(file, name) if is_tiff(file) else decode(file, name)
    except UnidentifiedImageError:
        cause = "not an image in a known format" if file.seek(0, os.SEEK_END) else "it is empty"
        raise BicamError(f"cannot read {name}: {cause}") from None


def _from_array(photo: np.ndarray | torch.Tensor, value_range: ValueRange | None) -> Samples:
    is_tensor = isinstance(photo, torch.Tensor)
    array = photo.cpu().numpy() if isinstance(photo, torch.Tensor) else photo
    unsigned = array.dtype.kind == "u" and array.itemsize <= 2
    if not (unsigned or (value_range and array.dtype.kind in "uif")):
        raise BicamError(
            f"an array of {photo.dtype} is ambiguous: give a photo as uint8 or uint16, or with a "
            "value_range; or preprocessed model input as a float torch tensor"
        )
    if array.ndim == 3 and array.shape[0] <= 4 and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise BicamError(f"a photo is [H, W], [H, W, C] or [C, H, W]; not {list(photo.shape)}")
    return Samples(np.atleast_3d(array))


def _scaled(samples: Samples, value_range: ValueRange | None, name: PathLike) -> Raster:
    values, planes = samples.values, []
    if values.dtype != np.uint8 or samples.white_is_zero or fits_bytes(value_range):
        planes = list(brightness(samples, value_range, name).transpose(2, 0, 1))
        alpha = opacity(samples)
        channels = planes if alpha is None else [*planes, alpha]
        values = np.dstack([(channel * 255).round().astype(np.uint8) for channel in channels])
    image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if image.has_transparency_data:
        return Raster(image.convert("RGBA"))
    deep = samples.values.dtype != np.uint8
    return Raster(image.convert("RGB"), tuple(map(Image.fromarray, planes)) if deep else ())
