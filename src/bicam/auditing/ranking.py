"""Testing every pattern briefly and the most suspicious ones at length, and scoring them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from random import Random
from typing import Any, NamedTuple, final

import numpy as np

from bicam.auditing.findings import Example, Finding
from bicam.auditing.kept import KeptPatches, ScannedPhoto
from bicam.auditing.masks import unpacked
from bicam.auditing.patterns import Pattern
from bicam.auditing.trials import MARGINS, PASTINGS, REMOVALS, RESULTS, TrialPlan
from bicam.runs import Task
from bicam.scanning.sources import values_digest


class Round(NamedTuple):
    name: str
    donors: int
    hosts: int
    controls: int


BRIEF, LONG = Round("brief", 4, 8, 4), Round("long", 6, 32, 24)
APART = BRIEF._replace(name="apart")
"""The brief trial again, without the cells of the class's stronger patterns."""
_MERGED = 2 / 3
"""A pattern that has this share of its cells in common with a stronger one is a side of that."""
_AS_TIGHT = 0.75
"""Its photos count for that one from this share of its tightness. A loose one matches any."""
_FEWEST_FINALISTS = 4
_FEWEST_EXTRA = 6
"""Patterns that are tested besides each class's tightest and its reddest."""
_BYSTANDERS, _FEWEST_BYSTANDERS = 6, 3
_HALF_EFFECT = 0.04
"""The effect that earns half of the full credit. A weak mark matters as well as a strong one."""
_AREA_POWER, _LEAST_AREA = 0.06, 0.03
"""A slight preference for small patterns, as a large piece of any photo turns others."""


@final
@dataclass
class Suspect:
    """A pattern, and the results of its trials so far."""

    key: str
    pattern: Pattern
    stronger: list[Pattern] = field(default_factory=list)
    """Those of its class whose cells it is tested without, the strongest first."""
    donors: list[ScannedPhoto] = field(default_factory=list)
    results: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def effect(self) -> float:
        """How many more photos it turns than random crops do, as a share."""
        if not self.results["pasted"]:
            return 0
        pasted, control = (_near(self.results[name]) for name in PASTINGS)
        return max(pasted - control, 0)

    @property
    def area(self) -> float:
        return max(float(np.mean([unpacked(mask) for mask in self.results["masks"]])), _LEAST_AREA)

    @property
    def has_cells(self) -> bool:
        """False if, in most photos, the stronger patterns and their rims leave it none."""
        return _share([bool(unpacked(mask).any()) for mask in self.results["masks"]]) >= 0.5

    @property
    def strength(self) -> tuple[float, float]:
        """Which of a class's patterns gets the cells that they share.

        By area, since a backdrop that takes in a mark turns as many photos as the mark does. By
        tightness too, since a loose pattern takes in whatever is red.
        """
        tightness = self.pattern.look.tightness
        return (tightness * self.effect) ** 2 / self.area, tightness

    @property
    def suspicion(self) -> float:
        """An object turns other photos too, but a mark looks the same every time."""
        tightness = self.pattern.look.tightness
        if not self.results["pasted"]:
            return tightness
        credit = self.effect / (self.effect + _HALF_EFFECT)
        return float(tightness * credit / self.area**_AREA_POWER)

    def finding(self, label: str, photos: int) -> Finding:
        """`photos` is how many the model gives the class."""
        pattern, results = self.pattern, self.results
        lost = {name: _share([margin <= 0 for margin in results[name]]) for name in REMOVALS}
        won = {n: _share([margin > 0 for margin in results[n]]) for n in PASTINGS if results[n]}
        boxes, masks = (dict(zip(self.donors, results[n], strict=True)) for n in ("boxes", "masks"))
        shown = [photo for photo in pattern.members if photo in boxes]
        return Finding(
            label=label,
            target=pattern.target,
            share=len(pattern.members) / photos,
            class_size=photos,
            removed=lost["removed"],
            removed_control=lost["removed_control"],
            pasted=won.get("pasted"),
            pasted_control=won.get("pasted_control"),
            tightness=pattern.look.tightness,
            suspicion=self.suspicion,
            tried={name: len(results[name]) for name in MARGINS},
            examples=tuple(Example(photo.path, tuple(boxes[photo])) for photo in shown),
            masks=tuple(unpacked(masks[photo]) for photo in shown),
            paths=tuple(photo.path for photo in pattern.members),
        )


def _share(outcomes: Sequence[bool]) -> float:
    return sum(outcomes) / len(outcomes)


def _near(margins: Sequence[float]) -> float:
    """The share of photos that turn, with credit for those that nearly do."""
    return float(np.mean(1 + np.tanh(np.divide(margins, 2))) / 2)


def suspects_among(by_class: Sequence[Sequence[Pattern]]) -> list[Suspect]:
    """Each class's tightest pattern and its reddest, and the tightest of the others."""
    chosen, others = list[Suspect](), list[Suspect]()
    for patterns in by_class:
        for number, pattern in enumerate(patterns):
            suspect = Suspect(f"{pattern.target}.{number}", pattern)
            (chosen if number == 0 or pattern.is_reddest else others).append(suspect)
    others.sort(key=lambda suspect: -suspect.pattern.look.tightness)
    return chosen + others[: max(_FEWEST_EXTRA, len(by_class) // 2)]


def tested(
    suspects: Sequence[Suspect],
    photos: Sequence[ScannedPhoto],
    evidence: Mapping[int, Sequence[KeptPatches]],
    run: Callable[[str, list[Task]], list[dict[str, Any]]],
) -> list[Suspect]:
    """Those that are left after merging, with their results. `run` gives a round's rows."""

    def test(some: Sequence[Suspect], stage: Round) -> None:
        tasks = [_task(one, stage, photos, evidence[one.pattern.target]) for one in some]
        for suspect, row in zip(some, run(stage.name, tasks) if tasks else [], strict=True):
            for name in RESULTS:
                suspect.results.setdefault(name, []).extend(row[name])

    test(suspects, BRIEF)
    families = _families(suspects)
    test([suspect for family in families for suspect in family[1:]], APART)
    whole = {suspect.key: suspect for suspect in suspects}
    left = [suspect for family in families for suspect in _merged(family, whole)]
    left.sort(key=lambda suspect: -suspect.suspicion)
    test(left[: max(_FEWEST_FINALISTS, len(left) // 10)], LONG)
    return left


def _families(suspects: Sequence[Suspect]) -> list[list[Suspect]]:
    """Each class's suspects, the strongest first. The others start again, without its cells."""
    families = dict[int, list[Suspect]]()
    for suspect in sorted(suspects, key=lambda suspect: suspect.strength, reverse=True):
        family = families.setdefault(suspect.pattern.target, [])
        stronger = [other.pattern for other in family]
        family.append(Suspect(suspect.key, suspect.pattern, stronger) if family else suspect)
    return list(families.values())


def _merged(family: Sequence[Suspect], whole: Mapping[str, Suspect]) -> list[Suspect]:
    """A suspect that lies in a stronger one's cells gives that one its photos, and is dropped.

    But one that was the more suspicious in its `whole` trial takes the strongest's place, since
    that is then a blurred view of it, which matches other photos too.
    """
    first, left = family[0], []
    for suspect in reversed(family[1:]):  # So that photos are passed on, if the owner goes too.
        overlaps = np.median(suspect.results["overlaps"], axis=0)
        if overlaps.max() < _MERGED and suspect.has_cells:
            left.append(suspect)
        elif overlaps.argmax() == 0 and _is_sharper(whole[suspect.key], first):
            first = whole[suspect.key]
        else:
            owner = family[overlaps.argmax()] if overlaps.argmax() else first
            if suspect.pattern.look.tightness >= _AS_TIGHT * owner.pattern.look.tightness:
                members = dict.fromkeys(owner.pattern.members + suspect.pattern.members)
                owner.pattern = owner.pattern._replace(members=list(members))
    return [first, *left]


def _is_sharper(one: Suspect, other: Suspect) -> bool:
    is_tighter = one.pattern.look.tightness > other.pattern.look.tightness
    return is_tighter and one.suspicion > other.suspicion


def _task(
    suspect: Suspect, stage: Round, photos: Sequence[ScannedPhoto], evidence: Sequence[KeptPatches]
) -> Task:
    """The suspect's next trial, on photos that it has not had. Its donors are noted."""
    pattern, members = suspect.pattern, set(suspect.pattern.members)
    unused = [photo for photo in pattern.members if photo not in suspect.donors]
    # The best matches show soonest whether there is anything to it. Random ones are fairer.
    donors = (sorted(unused) if suspect.donors else unused)[: stage.donors]
    earlier = suspect.donors[: stage.donors - len(donors)]
    suspect.donors += donors

    start = Random(pattern.target).randrange(len(photos))
    around = (photos[n] for n in chain(range(start, len(photos)), range(start)))
    others = (photo for photo in around if pattern.target not in photo.classes)
    done = len(suspect.results.get("pasted", ()))
    hosts = list(islice(others, done, done + stage.hosts))
    lacking = (each.photo for each in evidence if each.photo not in members)
    bystanders = list(islice(lacking, min(_BYSTANDERS, stage.controls)))
    if len(bystanders) < _FEWEST_BYSTANDERS:
        bystanders = hosts[::-1][:_BYSTANDERS]

    groups = donors, earlier, hosts, bystanders
    numbers = ([photo.number for photo in group] for group in groups)
    files = tuple(photo.file for photo in chain(*groups) if photo.file)
    rows = [[photo.digest for photo in group] for group in groups]
    stronger = [each.look for each in suspect.stronger]
    looks = [(values_digest(look.centre), look.tightness) for look in (pattern.look, *stronger)]
    facts = stage, pattern.target, looks, rows
    trial = TrialPlan(pattern.target, pattern.look, stronger, stage.controls, *numbers)
    return Task(trial, {"key": suspect.key}, files, facts)
