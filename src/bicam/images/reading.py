"""Anything that holds a photo, as an upright 8-bit RGB image."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from bicam.errors import BicamError, failing_as
from bicam.files import PathLike, is_path

Photo = PathLike | Image.Image | np.ndarray | torch.Tensor

MAX_PIXELS = 250_000_000
SMALL_SIDE = 448
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF", "AVIF", "PPM", "JPEG2000")
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp tif tiff bmp gif heic heif avif ppm pgm jp2".split()  # noqa: SIM905
)

register_heif_opener()
_limit_lock = threading.Lock()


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


def read_photo(photo: Photo) -> Image.Image:
    if is_path(photo):
        return _read_file(photo)
    if isinstance(photo, Image.Image):
        with failing_as(f"cannot read {getattr(photo, 'filename', '') or 'the image'}", OSError):
            _check_size(photo, "the image")
            return _to_rgb(ImageOps.exif_transpose(photo), "the image")
    if isinstance(photo, torch.Tensor | np.ndarray):
        return _to_rgb(_from_array(photo), "the array")
    raise BicamError(f"an image is a path, a PIL image, an array or a tensor; not {type(photo)}")


def small_copy(image: Image.Image) -> np.ndarray:
    """The photo as `[H, W, 3]` bytes, no larger than a figure needs."""
    scale = min(1.0, SMALL_SIDE / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return np.array(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2))


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Pillow's limit is a global below ours, so it is lifted as briefly as possible."""
    with _limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _read_file(path: PathLike) -> Image.Image:
    Image.init()
    with failing_as(f"cannot read {path}"), open(path, "rb") as file:
        try:
            with _without_pillows_limit():
                image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            cause = "not an image in a known format" if os.path.getsize(path) else "it is empty"
            raise BicamError(f"cannot read {path}: {cause}") from None
        _check_size(image, path)
        large = image.width * image.height > MAX_PIXELS // 4
        with _without_pillows_limit() if large else nullcontext():
            image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image, path)


def _check_size(image: Image.Image, name: PathLike) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise BicamError(
            f"{name} is {image.width} x {image.height} pixels; "
            f"an image has from one pixel to {MAX_PIXELS // 10**6} megapixels"
        )


def _from_array(photo: np.ndarray | torch.Tensor) -> Image.Image:
    if str(photo.dtype).removeprefix("torch.") != "uint8":
        raise BicamError(
            f"an array of {photo.dtype} is ambiguous: give a photo as uint8, "
            "or preprocessed model input as a float torch tensor"
        )
    is_tensor = isinstance(photo, torch.Tensor)
    array = photo.cpu().numpy() if isinstance(photo, torch.Tensor) else photo
    if array.ndim == 3 and array.shape[0] <= 4 and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise BicamError(f"a photo is [H, W], [H, W, C] or [C, H, W]; not {list(photo.shape)}")
    return Image.fromarray(array)


def _to_rgb(image: Image.Image, name: PathLike) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        grey = np.asarray(image, dtype=np.float32)
        # 32-bit integers have no white of their own; NumPy's default type often holds 8-bit values.
        white = {"F": 1, "I": 255 if grey.max() <= 255 else 65535}.get(image.mode, 65535)
        if not 0 <= grey.min() <= grey.max() <= white:
            raise BicamError(f"{name} has values outside 0 to {white}: save it as 8 or 16 bits")
        grey = np.where(grey == image.info.get("transparency", -1), white, grey)
        image = Image.fromarray((grey * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
