"""Localization: does a map lie on the object?"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from bicam.errors import BicamError, check_choice, check_share
from bicam.evaluation.maps import Maps, values_of
from bicam.explanation import Explanation
from bicam.images import Geometry
from bicam.statistics import average_precision

Masks = Sequence[Any] | Tensor | np.ndarray
Thresholds = float | Sequence[float]
THRESHOLD = 0.5


def thresholds_of(given: Thresholds) -> list[float]:
    thresholds = list(given) if isinstance(given, list | tuple) else [cast(float, given)]
    if not thresholds:
        raise BicamError("threshold is empty")
    for threshold in thresholds:
        check_share("threshold", threshold)
    return [float(threshold) for threshold in thresholds]


def localization(
    maps: Maps,
    target: Masks,
    rival: Masks | None = None,
    *,
    void: Masks | None = None,
    boxes: bool = False,
    index: int = 0,
    threshold: Thresholds = THRESHOLD,
) -> dict[str, Tensor]:
    """Score each image's map against boolean masks that span its photo; one value per image.

    The positive half is scored against `target` and the negative half against `rival`, each
    min-max scaled and cut at `threshold`. Any further thresholds add scores such as `iou_at_0.3`.
    With `boxes`, the whole signed map is scaled and each connected region becomes its bounding
    box. `void` pixels are left out. `index` picks the class.
    """
    cuts = thresholds_of(threshold)
    by_class = values_of(maps)
    check_choice("index", index, range(by_class.shape[1]))
    values = by_class[:, index].numpy()
    masks = [[None] * len(values) if m is None else m for m in (target, rival, void)]
    if any(len(each) != len(values) for each in masks):
        raise BicamError(f"give one mask for each of the {len(values)} images")
    rows = []
    for image, each in enumerate(zip(*masks, strict=True)):
        on, against, out = (
            None if m is None else torch.as_tensor(m).cpu().numpy() != 0 for m in each
        )
        if (
            on is None
            or on.ndim != 2
            or any(m is not None and m.shape != on.shape for m in (against, out))
        ):
            raise BicamError(f"the masks of image {image} must be [H, W] and of one size")
        geometry = (
            maps.geometry[image] if isinstance(maps, Explanation) else Geometry.whole(*on.shape)
        )
        signed = maps.signed if isinstance(maps, Explanation) else True
        heat = geometry.project(values[image], on.shape)
        rows.append(score_regions(heat, on, against, out, boxes, signed, cuts))
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}


def score_regions(
    heat: np.ndarray,
    target: np.ndarray,
    rival: np.ndarray | None,
    void: np.ndarray | None,
    boxes: bool,
    signed: bool,
    thresholds: Sequence[float],
) -> dict[str, float]:
    valid = np.ones_like(target) if void is None else ~void

    def overlaps(half: np.ndarray, truth: np.ndarray) -> dict[str, float]:
        first, *rest = (_overlap(_chosen(half, boxes, t)[valid], truth[valid]) for t in thresholds)
        further = zip(thresholds[1:], rest, strict=True)
        return first | {f"{name}_at_{t:g}": at[name] for t, at in further for name in ("iou", "f1")}

    scores = overlaps(heat, target)
    values, inside = heat[valid], target[valid]
    scores["pointing"] = float(inside[values >= values.max() - _noise(values)].mean())
    scores["average_precision"] = _average_precision(values, inside)
    if signed:
        scores["object_red"] = float(values[inside].sum() > 0)
    if signed and rival is not None:
        scores["rival_blue"] = float(values[rival[valid]].sum() < 0)
        negative = overlaps(-heat, rival)
        scores |= {f"negative_{name}": value for name, value in negative.items()}
    return scores


def _noise(values: np.ndarray) -> float:
    """Upsampling a flat map leaves rounding errors, which must not rank its pixels."""
    return 1e-6 * float(np.abs(values).max())


def _chosen(heat: np.ndarray, boxes: bool, threshold: float) -> np.ndarray:
    from scipy import ndimage

    heat = heat if boxes else heat.clip(min=0)
    low, high = heat.min(), heat.max()
    chosen = heat > low + threshold * (high - low) if high - low > _noise(heat) else heat > 0
    if boxes:
        for box in ndimage.find_objects(ndimage.label(chosen, np.ones((3, 3)))[0]):
            chosen[box] = True
    return chosen


def _overlap(chosen: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    both, picked, true = (int(mask.sum()) for mask in (chosen & truth, chosen, truth))
    return {
        "pixel_accuracy": float((chosen == truth).mean()),
        "iou": both / max(picked + true - both, 1),
        "f1": 2 * both / max(picked + true, 1),
        "precision": both / max(picked, 1),
        "recall": both / max(true, 1),
    }


def _average_precision(values: np.ndarray, truth: np.ndarray) -> float:
    flat = np.ptp(values) <= _noise(values)
    return average_precision(np.zeros_like(values) if flat else values, truth)
