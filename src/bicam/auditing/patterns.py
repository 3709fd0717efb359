"""The patterns that recur in one class's red evidence."""

import math
from collections.abc import Mapping, Sequence
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bicam.auditing.evidence import Evidence, Photo
from bicam.auditing.tokens import Space

PER_CLASS = 3
FEWEST_PHOTOS = 4
"""Of a class. A pattern is a patch and its matches in at least three other photos."""
_COMPARED, _SEEDING = 80, 48
"""Patches of the first photos are compared with those of a few more, whatever the class's size."""
_COMMON = 64
"""How many photos, of any class, show what is common."""
_RECURRENCE = 1 / 8
"""The share of photos whose matches count."""
_SHARED = 1 / 3
"""A pattern that shares more of its patches with tighter ones is another side of those."""
# Cosines with a pattern, as shares of its tightness:
_SAME, _ALIKE, _PIECE, _CORE, _PART = 0.75, 0.7, 0.6, 0.45, 0.3


class Look(NamedTuple):
    """What a pattern's patches look like."""

    centre: Tensor
    tightness: float
    """The mean cosine of its first patch with the best matches in other photos."""

    @property
    def part(self) -> float:
        """The least cosine of a patch that shows a part of it. Few channels match by chance."""
        chance = 2.5 / math.sqrt(len(self.centre))
        return min(max(_PART * self.tightness, chance), _SAME * self.tightness)

    def likeness(self, patches: Tensor) -> Tensor:
        """The cosines of `[..., channels]` with a wider centre, which the closest of them join.

        So a pattern with many looks, such as the four sides of a frame, is found whole.
        """
        close = patches[patches @ self.centre >= self.part]
        return patches @ F.normalize(self.centre + F.normalize(close.sum(0), dim=0), dim=0)

    def extent(self, described: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """For a photo's `[rows, cols, channels]`: all of the pattern, and its best piece's core."""
        cosines, likeness = (described @ self.centre).numpy(), self.likeness(described).numpy()
        best = cosines == cosines.max()
        sure = best | (cosines >= _PIECE * self.tightness)
        core = likeness >= max(self.part, _CORE * self.tightness)
        return _grown(sure, likeness >= self.part), _grown(best, core)


def _grown(start: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """`start`, and the allowed cells that are joined to it by sides or corners."""
    from scipy import ndimage

    return ndimage.binary_propagation(start, np.ones((3, 3)), allowed)


class Pattern(NamedTuple):
    target: int
    look: Look
    seed: tuple[str, int]
    """The content of the photo, and the cell, where it was first seen."""
    members: list[Photo]
    """The class's photos that have it among their kept cells, the best match first."""


def patterns_by_class(
    by_class: Mapping[int, Sequence[Evidence]], space: Space
) -> list[list[Pattern]]:
    """Of each class that has enough photos, the tightest first. The work grows linearly."""
    if not by_class:
        return []
    anywhere = _distinct(sorted(chain(*by_class.values()), key=lambda each: each.photo))[:_COMMON]
    common = _described(anywhere, space)
    found = []
    for target, evidence in by_class.items():
        if is_enough(evidence):
            is_other = [target not in each.photo.classes for each in anywhere]
            found.append(_patterns(target, evidence, common[is_other], space))
    return found


def is_enough(evidence: Sequence[Evidence]) -> bool:
    return len(_distinct(evidence)) >= FEWEST_PHOTOS


def _distinct(evidence: Sequence[Evidence]) -> list[Evidence]:
    """Copies of one file count once, as they match everywhere."""
    return list({each.photo.content: each for each in evidence}.values())


def _patterns(
    target: int, evidence: Sequence[Evidence], elsewhere: Tensor, space: Space
) -> list[Pattern]:
    """`elsewhere` holds the patches of some photos of other classes."""
    sample = _distinct(evidence)[:_COMPARED]
    patches = _described(sample, space)
    if not (looks := _looks(patches, _seeds(sample, patches, elsewhere))):
        return []
    centres = torch.stack([look.centre for look, _ in looks])
    parts = (_described(some, space) @ centres.T for some in batched(evidence, 256, strict=False))
    cosines = torch.cat([part.amax(1) for part in parts])
    patterns = []
    for (look, (photo, patch)), own in zip(looks, cosines.T, strict=True):
        order = own.argsort(descending=True, stable=True)
        members = [evidence[n].photo for n in order[own[order] >= _SAME * look.tightness].tolist()]
        if len({member.content for member in members}) >= FEWEST_PHOTOS - 1:
            seed = sample[photo].photo.content, int(sample[photo].cells[patch])
            patterns.append(Pattern(target, look, seed, members))
    return patterns


def _described(evidence: Sequence[Evidence], space: Space) -> Tensor:
    """`[photos, patches, channels]`, with zeros where a photo has fewer patches."""
    each = [space.describe(one.tokens, one.grid, one.cells) for one in evidence]
    return pad_sequence(each, batch_first=True)


def _seeds(sample: Sequence[Evidence], patches: Tensor, elsewhere: Tensor) -> Tensor:
    """The tightness of the first photos' patches, or zero for one that starts no pattern.

    A patch that is not red starts one only if other classes lack it, which rules out a plain sky.
    """
    tightness = torch.empty(patches[:_SEEDING].shape[:2])
    for number, own in enumerate(patches[:_SEEDING]):
        best = (patches @ own.T).amax(1)
        best[number] = -1
        tightness[number] = _recurring(best)
        faint = tightness[number, sample[number].red :]
        if len(elsewhere):
            outside = _recurring((elsewhere @ own[sample[number].red :].T).amax(1))
            faint[outside >= _ALIKE * faint] = 0
        else:
            faint.zero_()
    return tightness


def _recurring(best: Tensor) -> Tensor:
    """From each patch's best cosine in each photo, `[photos, patches]`, the mean of the highest."""
    matches = max(FEWEST_PHOTOS - 1, round(len(best) * _RECURRENCE))
    return best.topk(min(matches, len(best)), dim=0).values.mean(0)


def _looks(patches: Tensor, tightness: Tensor) -> list[tuple[Look, tuple[int, int]]]:
    """Each with the photo and the patch that it grew from. `tightness` is used up."""
    looks = list[tuple[Look, tuple[int, int]]]()
    taken = torch.zeros(patches.shape[:2], dtype=torch.bool)
    for _ in range(3 * PER_CLASS):
        if len(looks) == PER_CLASS or tightness.max() <= 0:
            break
        photo, patch = divmod(int(tightness.argmax()), tightness.shape[1])
        tightest = float(tightness[photo, patch])
        alike = (patches @ patches[photo, patch] >= _ALIKE * tightest).float()
        weights = alike / alike.sum(1, keepdim=True).clamp(min=1)  # Every photo counts the same.
        look = Look(F.normalize(weights.flatten() @ patches.flatten(0, 1), dim=0), tightest)
        parts = look.likeness(patches) >= look.part
        if (parts & taken).sum() <= _SHARED * parts.sum():
            looks.append((look, (photo, patch)))
        taken |= parts
        tightness[taken[:_SEEDING]] = 0
        tightness[photo, patch] = 0
    return looks
