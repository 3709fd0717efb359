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

from bicam.auditing.kept import KeptPatches, ScannedPhoto
from bicam.auditing.masks import grown
from bicam.auditing.tokens import Space

PER_CLASS = 3
"""Patterns that grow from the tightest patches. One more may grow from the reddest."""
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
_LEAD = 1 / 2
"""How far a match must stand out from other classes; see `_least_match`."""
_REFITS = (1 / 3, _LEAD, _LEAD)
"""The same for each move of a pattern's centre. The first reaches out to its other looks."""
_REDDEST, _REDDEST_SHARE = 2, 1 / 4
"""So many of a photo's cells are its reddest. They seed a pattern if this share of photos agree."""
_DUPLICATE = 0.8
"""The cosine of two centres that stand for one pattern."""

# Each of these is multiplied by a pattern's tightness, to give the least cosine with its centre:
_SURE, _LOOSE = 0.75, 0.5
"""Of a match. It lies between the two, and is higher if other classes come close."""
_ALIKE = 0.7
"""Of the patches that make the first centre."""
_PIECE, _CORE, _PART = 0.6, 0.45, 0.3
"""Of a cell that starts a piece of the mask, of one in the box, and of any other in the mask."""

Seed = tuple[int, int]
"""The numbers of a photo and of one of its kept patches."""


class Look(NamedTuple):
    """What a pattern's patches look like."""

    centre: Tensor
    tightness: float
    """The mean cosine of its first patch with the best matches in other photos."""

    def least(self, share: float, floor: float = 0) -> float:
        """The cosine that lies this share of the way from `floor` to the tightness.

        It is above what random patches reach, which is more where they have few channels.
        """
        chance = 2.5 / math.sqrt(len(self.centre))
        wanted = floor + share * (self.tightness - floor)
        return min(max(wanted, chance), _SURE * self.tightness)

    def likeness(self, patches: Tensor, floor: float = 0) -> Tensor:
        """The cosines of `[..., channels]` with a wider centre, which the closest of them join.

        So a pattern with many looks, such as the four sides of a frame, is found whole.
        """
        close = patches[patches @ self.centre >= self.least(_PART, floor)]
        return patches @ F.normalize(self.centre + F.normalize(close.sum(0), dim=0), dim=0)

    def extent(self, described: Tensor, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a photo's `[rows, cols, channels]`: all of the pattern, and its best piece's core.

        Both keep to the `free` cells.
        """
        cosines = (described @ self.centre).numpy()
        # Attention tells every token about a mark, so a part must stand out from the photo's rest.
        floor = max(float(np.quantile(cosines, 0.25)), 0)
        likeness = self.likeness(described, floor).numpy()
        floor = max(float(np.quantile(likeness, 0.25)), 0)
        parts, core = (free & (likeness >= self.least(share, floor)) for share in (_PART, _CORE))
        best = free & (cosines == cosines.max(where=free, initial=-1))
        sure = best | (free & (cosines >= self.least(_PIECE, floor)))
        return grown(sure, parts), grown(best, core)


class Pattern(NamedTuple):
    target: int
    look: Look
    members: list[ScannedPhoto]
    """The class's photos that have it among their kept cells, the best match first."""
    is_reddest: bool
    """Whether it is what the reddest cells of the class's photos show."""


def patterns_by_class(
    by_class: Mapping[int, Sequence[KeptPatches]], space: Space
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


def is_enough(evidence: Sequence[KeptPatches]) -> bool:
    return len(_distinct(evidence)) >= FEWEST_PHOTOS


def _distinct(evidence: Sequence[KeptPatches]) -> list[KeptPatches]:
    """Copies of one file count once, as they match everywhere."""
    return list({each.photo.content: each for each in evidence}.values())


def _patterns(
    target: int, evidence: Sequence[KeptPatches], elsewhere: Tensor, space: Space
) -> list[Pattern]:
    """`elsewhere` holds the patches of some photos of other classes."""
    sample = _distinct(evidence)[:_COMPARED]
    patches = _described(sample, space)
    looks, reddest = _looks(patches, _tightness(sample, patches, elsewhere), elsewhere)
    if not looks:
        return []

    centres = torch.stack([look.centre for look in looks.values()])
    parts = (_described(some, space) @ centres.T for some in batched(evidence, 256, strict=False))
    cosines = torch.cat([part.amax(1) for part in parts])
    patterns = []
    for (seed, look), own in zip(looks.items(), cosines.T, strict=True):
        order = own.argsort(descending=True, stable=True)
        matches = order[own[order] >= _least_match(look, patches, elsewhere, _LEAD)]
        members = [evidence[n].photo for n in matches.tolist()]
        if len({member.content for member in members}) >= FEWEST_PHOTOS - 1:
            patterns.append(Pattern(target, look, members, seed == reddest))
    return sorted(patterns, key=lambda pattern: -pattern.look.tightness)


def _described(evidence: Sequence[KeptPatches], space: Space) -> Tensor:
    """`[photos, patches, channels]`, with zeros where a photo has fewer patches."""
    each = [space.describe(one.tokens, one.grid, one.cells) for one in evidence]
    return pad_sequence(each, batch_first=True)


def _tightness(sample: Sequence[KeptPatches], patches: Tensor, elsewhere: Tensor) -> Tensor:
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


def _looks(
    patches: Tensor, tightness: Tensor, elsewhere: Tensor
) -> tuple[dict[Seed, Look], Seed | None]:
    """Each by its seed, and which of them the reddest cells show."""
    tightest = _tightest_looks(patches, tightness.clone())
    looks = {seed: _refitted(look, patches, elsewhere) for seed, look in tightest.items()}
    if not (reddest := _reddest_seed(patches, tightness)):
        return looks, None
    first = _look_of(patches[reddest], float(tightness[reddest]), patches[:, :_REDDEST])
    look = _refitted(first, patches, elsewhere)
    for seed, other in looks.items():
        if other.centre @ look.centre >= _DUPLICATE:
            return looks, seed
    return looks | {reddest: look}, reddest


def _tightest_looks(patches: Tensor, tightness: Tensor) -> dict[Seed, Look]:
    """Each by its seed. `tightness` is used up."""
    looks = dict[Seed, Look]()
    taken = torch.zeros(patches.shape[:2], dtype=torch.bool)
    for _ in range(3 * PER_CLASS):
        if len(looks) == PER_CLASS or tightness.max() <= 0:
            break
        seed = divmod(int(tightness.argmax()), tightness.shape[1])
        look = _look_of(patches[seed], float(tightness[seed]), patches)
        parts = look.likeness(patches) >= look.least(_PART)
        if (parts & taken).sum() <= _SHARED * parts.sum():
            looks[seed] = look
        taken |= parts
        tightness[taken[:_SEEDING]] = 0
        tightness[seed] = 0
    return looks


def _reddest_seed(patches: Tensor, tightness: Tensor) -> Seed | None:
    """The reddest cell that is most like those of the other photos, if enough of them match it.

    A plain backdrop is tighter than a mark whose background varies, and would hide it.
    """
    reddest, tightness = patches[:, :_REDDEST], tightness[:, :_REDDEST]
    best = torch.einsum("pkc,qlc->pkql", reddest[:_SEEDING], reddest).amax(3)
    matches = (best >= _ALIKE * tightness[..., None]).sum(2) * (tightness > 0)
    if matches.max() < max(FEWEST_PHOTOS, len(patches) * _REDDEST_SHARE):
        return None
    return divmod(int(matches.argmax()), matches.shape[1])


def _look_of(seed: Tensor, tightness: float, patches: Tensor) -> Look:
    return Look(_centre(patches, patches @ seed >= _ALIKE * tightness), tightness)


def _centre(patches: Tensor, chosen: Tensor) -> Tensor:
    """The direction of the chosen patches' mean, in which every photo counts the same."""
    weights = chosen / chosen.sum(1, keepdim=True).clamp(min=1)
    return F.normalize(weights.flatten() @ patches.flatten(0, 1), dim=0)


def _refitted(look: Look, patches: Tensor, elsewhere: Tensor) -> Look:
    """A seed shows a mark on one background. The mean of ever more matches shows the mark alone."""
    for lead in _REFITS:
        matches = patches @ look.centre >= _least_match(look, patches, elsewhere, lead)
        if matches.any():
            look = look._replace(centre=_centre(patches, matches))
    return look


def _least_match(look: Look, patches: Tensor, elsewhere: Tensor, lead: float) -> float:
    """The cosine that is `lead` of the way from other classes' best photos to a usual match."""
    sure, best = _SURE * look.tightness, (patches @ look.centre).amax(1)
    if not len(elsewhere) or best.max() < sure:
        return sure
    outside = (elsewhere @ look.centre).amax(1).quantile(0.9)
    least = float(outside.lerp(best[best >= sure].median(), lead))
    return min(max(least, look.least(_LOOSE)), sure)
