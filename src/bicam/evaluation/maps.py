"""The maps that a metric takes."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bicam.errors import BicamError
from bicam.explanation import Explanation
from bicam.images import Batch, Geometry
from bicam.models import Model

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


def check_same_images(explanation: Explanation, batch: Batch, model: Model) -> None:
    """Refuse an explanation of other images. A photo and the tensor made of it are the same."""
    given = batch.small_copies(model.known_preprocess)
    each = zip(explanation.photos, explanation.geometry, given, batch.items, strict=True)
    for number, (photo, geometry, other, item) in zip(batch.numbers, each, strict=True):
        if photo.shape == other.shape and geometry.size == item.geometry.size:
            a, b, least = photo.mean(2), other.mean(2), 0.99
        else:
            a, b, least = _coarse(photo, geometry), _coarse(other, item.geometry), 0.85
        spread = a.std() * b.std()
        alike = ((a - a.mean()) * (b - b.mean())).mean() >= least * spread > 0
        if not alike and np.abs(a - b).mean() > 1:
            raise BicamError(
                f"the explanation is of other images: image {number} ({item.source or 'no file'}) "
                "is not the one that it holds"
            )


def _coarse(photo: np.ndarray, geometry: Geometry) -> np.ndarray:
    """What the model was given of a small copy, in 24 x 24 greys."""
    scale = photo.shape[1] / geometry.size[1], photo.shape[0] / geometry.size[0]
    left, top, right, bottom = (
        round(side * scale[i % 2]) for i, side in enumerate(geometry.view.corners)
    )
    view = Image.fromarray(photo).crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    return np.asarray(view.resize((24, 24), Image.Resampling.BILINEAR)).mean(2)
