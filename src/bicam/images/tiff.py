"""TIFF files. tifffile reads the structure and scientific values; Pillow reads the rest."""

import math
from typing import IO, Any

import numpy as np

from bicam.errors import BicamError
from bicam.files import PathLike
from bicam.images.decoding import Decoded, Header, check_size, decode
from bicam.images.levels import Samples

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # PhotometricInterpretation.


def is_tiff(file: IO[bytes]) -> bool:
    start = file.read(4)
    file.seek(0)
    return start in _SIGNATURES


def decode_tiff(file: IO[bytes], name: PathLike) -> Decoded:
    import tifffile

    with tifffile.TiffFile(file, name="image.tif") as tiff:
        page = _only_page(tiff, name)
        check_size(page.imagewidth, page.imagelength, name)
        colours = 3 if page.photometric == _RGB else 1
        by_value = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        has_alpha = any(page.extrasamples[:1])
        if by_value and colours == 1 and page.samplesperpixel > 1 + has_alpha:
            raise BicamError(
                f"{name} has {page.samplesperpixel} channels that are not RGB: save one, or RGB"
            )
        if not by_value or page.bitspersample < 8 or (page.dtype == np.uint8 and has_alpha):
            return decode(file, name, page.index)
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if not page.is_contiguous and max(ends) > tiff.filehandle.size:  # tifffile adds zeros.
            raise BicamError(f"cannot read {name}: the file is truncated")
        values = page.asarray(squeeze=False)[:, 0]  # [planes, H, W, samples]
        values = np.dstack(list(values))[..., : colours + has_alpha]
        return Decoded(_described(values, page), page.tags.valueof("Orientation", 1))


def tiff_header(file: IO[bytes], name: PathLike) -> Header:
    import tifffile

    with tifffile.TiffFile(file, name="image.tif") as tiff:
        page = _only_page(tiff, name)
        return Header((page.imagelength, page.imagewidth), page.tags.valueof("Orientation", 1))


def _only_page(tiff: Any, name: PathLike) -> Any:
    """The largest page. Thumbnails and a pyramid's levels are marked as such, or much smaller."""
    pages = [page for page in tiff.pages if page.shape and not page.is_mask]
    if not pages:
        raise BicamError(f"cannot read {name}: it holds no image")
    main = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    area = main.imagewidth * main.imagelength
    full = [p for p in pages if not p.is_reduced and p.imagewidth * p.imagelength > area / 2]
    # One directory can stand for a whole stack: as a volume, or in ImageJ's and tifffile's files.
    described = math.prod(tiff.series[0].shape) // main.size
    if (count := max(len(full), main.imagedepth, described)) > 1:
        raise BicamError(f"{name} is a stack of {count} pages: save the one that you mean")
    return main


def _described(values: np.ndarray, page: Any) -> Samples:
    """White is a declared depth that holds the values, and is less than the type's own.

    Many writers put the brightest pixel in MaxSampleValue, so only 2^n - 1 counts as a depth.
    """
    white = None
    if values.dtype.kind in "ui":
        stated = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
        depths = [stated] if stated == 2 ** stated.bit_length() - 1 else []
        depths.append(2**page.bitspersample - 1)
        most, limit = max(1, values[..., 0].max()), np.iinfo(values.dtype).max
        white = next((value for value in depths if most <= value < limit), None)
    return Samples(values, white, page.photometric == _WHITE_IS_ZERO)
