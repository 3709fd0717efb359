"""Whether an explanation belongs to the images and the model that it is tested with."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bicam.errors import BicamError
from bicam.explanation import Explanation
from bicam.images import Batch, Geometry
from bicam.models import EMBEDDING, Model, Readout

_SAME_PHOTO, _SAME_VIEW = 0.99, 0.85
"""The least correlation of two copies of a photo, and of a photo and the tensor made of it."""
_ON_PURPOSE = "To test its maps on this model, give faithfulness their values and a target"


def check_same_model(
    explanation: Explanation, model: Model, columns: Tensor, readout: Readout
) -> None:
    """Refuse an explanation whose outputs are not the `columns` that the model gives its images."""
    if explanation.answer:
        raise BicamError(f"these maps are of an answer's words, and {model.name} has no words")
    stored = explanation.logits
    if stored.shape != columns.shape:
        raise BicamError(f"the explanation is of a model with other outputs than {model.name}")
    gap, size = float((columns.cpu() - stored).abs().max()), float(stored.abs().max())
    if gap <= max(3e-3, 8 * torch.finfo(model.dtype).eps) * size:
        return  # They are the very same outputs, whatever they are called.
    if model.labels and explanation.names != readout.names:
        raise BicamError(
            f"the explanation is of a model with other classes than {model.name}. {_ON_PURPOSE}"
        )
    if any(map(_is_lost, explanation.photos)):
        suspects = "other images, or of another model or dtype"
    elif gap > _rounding(model, size):
        suspects = "another model, or of other preprocessing or inputs"
    else:
        return
    raise BicamError(
        f"the explanation is of {suspects}: its outputs differ from those of {model.name} by up "
        f"to {gap:.3g}. {_ON_PURPOSE}"
    )


def _rounding(model: Model, size: float) -> float:
    """How far another dtype may move outputs of this size, with room to spare.

    It does not shrink for an output that happens to lie near zero.
    """
    if model.stated_task == EMBEDDING:
        return 0.02
    least = 0.5 if model.prompts else 0.1  # A prompt's logit is about a hundred times a cosine.
    return max(least, size / 10)


def check_same_images(explanation: Explanation, batch: Batch, model: Model) -> None:
    """Refuse an explanation of other images. A photo and the tensor made of it are the same."""
    given = batch.small_copies(model.known_preprocess)
    for at, (number, item) in enumerate(zip(batch.numbers, batch.items, strict=True)):
        photo, geometry = explanation.photos[at], explanation.geometry[at]
        if not _is_lost(photo) and not _same_picture(photo, geometry, given[at], item.geometry):
            raise BicamError(
                f"the explanation is of other images: image {number} ({item.source or 'no file'}) "
                "is not the one that it holds"
            )


def _is_lost(photo: np.ndarray) -> bool:
    """A scan's row has plain grey for a photo that is gone. Then only the outputs can tell."""
    return photo.min() == photo.max()


def _same_picture(photo: np.ndarray, own: Geometry, other: np.ndarray, its: Geometry) -> bool:
    if photo.shape == other.shape and own.size == its.size:
        if _alike(_grey(photo), _grey(other), _SAME_PHOTO):
            return True
        if own.view == its.view:
            return False
    return _alike(_coarse(photo, own), _coarse(other, its), _SAME_VIEW)


def _alike(a: np.ndarray, b: np.ndarray, least_correlation: float) -> bool:
    if np.abs(a - b).mean() <= 1:  # In levels of 255.
        return True
    if a.std() == 0 or b.std() == 0:  # A flat picture has no correlation.
        return False
    return np.corrcoef(a.ravel(), b.ravel())[0, 1] >= least_correlation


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
