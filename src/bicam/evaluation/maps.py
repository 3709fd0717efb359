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


def check_as_many(values: Tensor, images: int) -> None:
    if len(values) != images:
        raise BicamError(f"there are maps for {len(values)} images, but {images} images")


def check_same_outputs(explanation: Explanation, model: Model, logits: Tensor) -> None:
    if explanation.answer:
        raise BicamError(f"these maps are of an answer's words, and {model.name} has no words")
    if explanation.logits.shape[1] != logits.shape[1]:
        raise BicamError(f"the explanation is of a model with other outputs than {model.name}")


def check_same_images(explanation: Explanation, batch: Batch, model: Model, logits: Tensor) -> None:
    """Refuse an explanation of other images. A photo and the tensor made of it are the same.

    `logits` are the model's for the batch. They decide where a scan's row has lost its photo.
    """
    given = batch.small_copies(model.known_preprocess)
    for at, (number, item) in enumerate(zip(batch.numbers, batch.items, strict=True)):
        photo, stored = explanation.photos[at], explanation.logits[at]
        if _same_picture(photo, explanation.geometry[at], given[at], item.geometry):
            continue
        tolerance = max(3e-3, 8 * torch.finfo(model.dtype).eps) * stored.abs().max()
        if np.ptp(photo) or (logits[at].cpu() - stored).abs().max() > tolerance:
            raise BicamError(
                f"the explanation is of other images: image {number} ({item.source or 'no file'}) "
                "is not the one that it holds"
            )


def _same_picture(photo: np.ndarray, own: Geometry, other: np.ndarray, its: Geometry) -> bool:
    if photo.shape == other.shape and own.size == its.size:
        if _alike(_grey(photo), _grey(other), 0.99):
            return True
        if own.view == its.view:
            return False
    return _alike(_coarse(photo, own), _coarse(other, its), 0.85)


def _alike(a: np.ndarray, b: np.ndarray, least_correlation: float) -> bool:
    covariance = ((a - a.mean()) * (b - b.mean())).mean()
    return covariance >= least_correlation * a.std() * b.std() > 0 or np.abs(a - b).mean() <= 1


def _grey(photo: np.ndarray) -> np.ndarray:
    """As a model with one channel sees it."""
    return np.asarray(Image.fromarray(photo).convert("L"), float)


def _coarse(photo: np.ndarray, geometry: Geometry) -> np.ndarray:
    """What the model was given of a small copy, in 24 x 24 greys."""
    scale = photo.shape[1] / geometry.size[1], photo.shape[0] / geometry.size[0]
    left, top, right, bottom = (
        round(side * scale[i % 2]) for i, side in enumerate(geometry.view.corners)
    )
    view = Image.fromarray(photo).crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    return _grey(np.asarray(view.resize((24, 24), Image.Resampling.BILINEAR)))
