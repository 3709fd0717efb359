"""Which stored values mean black and white."""

from typing import NamedTuple

import numpy as np

from bicam.errors import BicamError
from bicam.files import PathLike

ValueRange = tuple[float, float]
_ASK = (
    "give the values that mean black and white as value_range (--value-range), "
    "such as 0,4095 for 12 bits"
)


class Samples(NamedTuple):
    """An image's stored values, `[H, W, C]`. The last of two or four channels is alpha."""

    values: np.ndarray
    white: int | None = None  # As the file declares it.
    white_is_zero: bool = False


def fits_bytes(value_range: ValueRange | None) -> bool:
    """A range such as (0, 4095) or (0, 1) is about deeper images, and leaves 8-bit ones alone."""
    return value_range is not None and value_range[0] >= 0 and 1 < value_range[1] <= 255


def brightness(samples: Samples, value_range: ValueRange | None, name: PathLike) -> np.ndarray:
    """The colour channels as floats from 0 (black) to 1 (white)."""
    colour = samples.values[..., : 1 if samples.values.shape[2] < 3 else 3]
    if colour.dtype.kind == "f" and not np.isfinite(colour).all():
        raise BicamError(f"{name} holds NaN or infinity")
    if colour.dtype == np.uint8 and not fits_bytes(value_range):
        value_range = (0, 255)
    low, high = value_range or _own_range(colour, samples.white, name)
    exact = colour.astype(np.result_type(colour.dtype, np.float32))
    scaled = ((exact - low) / (high - low)).clip(0, 1).astype(np.float32, copy=False)
    return 1 - scaled if samples.white_is_zero else scaled


def opacity(samples: Samples) -> np.ndarray | None:
    """The alpha channel as floats from 0 to 1, if there is one."""
    if samples.values.shape[2] not in (2, 4):
        return None
    alpha = samples.values[..., -1]
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    if samples.white and alpha.max() <= samples.white:
        opaque = samples.white
    return (alpha.astype(np.float32) / opaque).clip(0, 1)


def _own_range(colour: np.ndarray, white: int | None, name: PathLike) -> ValueRange:
    """The declared range, or else that of the type if the values leave no doubt."""
    least, most, kind = colour.min().item(), colour.max().item(), colour.dtype
    if white and least >= 0 and most <= white:
        return 0, white
    if kind.kind == "f":
        if least > -0.01 and most < 1.01:
            return 0, 1
    elif kind.itemsize > 2 and least >= 0 and most <= 255:
        return 0, 255  # NumPy's default integers often hold 8-bit values.
    else:
        limits = np.iinfo(np.uint16 if kind.itemsize > 2 else kind)
        low, high = limits.min if least < 0 else 0, limits.max
        # 14 bits or fewer stay in the lowest quarter, but for a hot pixel or a burnt-in label.
        bright = np.count_nonzero(colour > high // 4) >= np.count_nonzero(colour) / 1000
        if low <= least and most <= high and bright and (least >= 0 or least < low // 4):
            return low, high
    raise BicamError(
        f"the range of {name} is ambiguous: it holds {kind.name} values from {least:g} to "
        f"{most:g}; {_ASK}"
    )
