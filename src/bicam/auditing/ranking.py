"""Testing every pattern briefly and the most suspicious ones at length, and ranking them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from random import Random
from typing import Any, NamedTuple, final

import numpy as np

from bicam.auditing.evidence import Evidence, Photo
from bicam.auditing.findings import Example, Finding
from bicam.auditing.patterns import Pattern
from bicam.auditing.trials import MARGINS, PASTINGS, REMOVALS, Trial, unpacked
from bicam.runs import Task, digest


class Round(NamedTuple):
    name: str
    donors: int
    hosts: int
    controls: int


BRIEF, LONG = Round("brief", 4, 8, 4), Round("long", 6, 32, 24)
_FEWEST_FINALISTS = 4
_FEWEST_EXTRA = 6
"""Patterns that are tested besides each class's tightest."""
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
    donors: list[Photo] = field(default_factory=list)
    results: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def suspicion(self) -> float:
        """An object turns other photos too, but a mark looks the same every time."""
        tightness = self.pattern.look.tightness
        if not self.results["pasted"]:
            return tightness
        pasted, control = (_near(self.results[name]) for name in PASTINGS)
        effect = max(pasted - control, 0)
        area = np.mean([unpacked(mask).mean() for mask in self.results["masks"]])
        credit = effect / (effect + _HALF_EFFECT)
        return float(tightness * credit / max(area, _LEAST_AREA) ** _AREA_POWER)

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
    """Each class's tightest pattern, and the tightest of the others."""
    each = [[Suspect(f"{p.target}.{n}", p) for n, p in enumerate(own)] for own in by_class if own]
    others = [suspect for own in each for suspect in own[1:]]
    others.sort(key=lambda suspect: -suspect.pattern.look.tightness)
    return [own[0] for own in each] + others[: max(_FEWEST_EXTRA, len(each) // 2)]


def ranked(
    suspects: Sequence[Suspect],
    photos: Sequence[Photo],
    evidence: Mapping[int, Sequence[Evidence]],
    run: Callable[[str, list[Task]], list[dict[str, Any]]],
) -> list[Suspect]:
    """`run` gives the rows of a round's tasks."""

    def after(some: Sequence[Suspect], stage: Round) -> list[Suspect]:
        """All suspects, the most suspicious first, once these have had this trial."""
        tasks = [_task(one, stage, photos, evidence[one.pattern.target]) for one in some]
        for suspect, row in zip(some, run(stage.name, tasks) if tasks else [], strict=True):
            for name in (*MARGINS, "boxes", "masks"):
                suspect.results.setdefault(name, []).extend(row[name])
        return sorted(suspects, key=lambda suspect: -suspect.suspicion)

    finalists = after(suspects, BRIEF)[: max(_FEWEST_FINALISTS, len(suspects) // 10)]
    return after(finalists, LONG)


def _task(
    suspect: Suspect, stage: Round, photos: Sequence[Photo], evidence: Sequence[Evidence]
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
    facts = stage, pattern.target, pattern.seed, digest([e.photo.digest for e in evidence]), rows
    trial = Trial(pattern.target, pattern.look, stage.controls, *numbers)
    return Task(trial, {"key": suspect.key}, files, facts)
