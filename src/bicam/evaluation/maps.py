"""The maps that a metric takes."""

import numpy as np
import torch
from torch import Tensor

from bicam.errors import BicamError
from bicam.explanation import Explanation

Maps = Explanation | Tensor | np.ndarray


def values_of(maps: Maps) -> Tensor:
    """`[images, classes, rows, cols]`; a tensor with no class axis has one class."""
    values = maps.values if isinstance(maps, Explanation) else torch.as_tensor(maps)
    if values.ndim not in (3, 4):
        raise BicamError(
            "maps are [images, rows, cols] or [images, classes, rows, cols], not "
            f"{list(values.shape)}"
        )
    if not values.isfinite().all():
        raise BicamError("the maps hold NaN or infinity")
    return (values[:, None] if values.ndim == 3 else values).detach().float().cpu()


def check_as_many(values: Tensor, images: int) -> None:
    if len(values) != images:
        raise BicamError(f"there are maps for {len(values)} images, but {images} images")
