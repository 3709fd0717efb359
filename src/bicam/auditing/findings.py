"""What an audit found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np

from bicam.scanning import ScanRun
from bicam.viewer import Report

_CHANCE = 0.05
"""The p-value up to which a test counts as passed."""


class Example(NamedTuple):
    path: str
    """Or `#` and the number of an image that has no file."""
    box: tuple[int, int, int, int]
    """Of the pattern's best piece: left, top, right and bottom, in the upright photo's pixels."""


@final
@dataclass(frozen=True)
class Finding:
    """A pattern that recurs in one class's red evidence, and what the model does about it."""

    label: str
    target: int
    """The class's index."""
    share: float
    """Of the photos that the model gives this class, those in which the pattern was found."""
    class_size: int
    """How many photos the model gives this class."""
    removed: float
    """Of photos with the pattern, the share that lose the class when it is greyed out."""
    removed_control: float
    """The same, with the pattern's shape greyed out somewhere else."""
    pasted: float | None
    """Of other photos, the share that get the class when it is pasted in. None without any."""
    pasted_control: float | None
    """The same for random crops of its shape."""
    tightness: float
    """How alike its copies are, from 0 to 1."""
    suspicion: float
    tried: dict[str, int]
    """How many photos each of the four shares was measured on."""
    examples: tuple[Example, ...] = field(repr=False)
    """The photos that it was removed from, the best match first."""
    masks: tuple[np.ndarray, ...] = field(repr=False, compare=False)
    """Where it lies in each example, as a boolean square that stands for the model's input."""
    paths: tuple[str, ...] = field(repr=False)
    """All the photos that `share` counts."""

    @property
    def confirmed(self) -> bool:
        """Whether pasting or removing it changes more photos than its control, beyond chance."""
        return self._beats_control("pasted") or self._beats_control("removed")

    def _beats_control(self, test: str) -> bool:
        from scipy.stats import fisher_exact

        table = []
        for name in (test, f"{test}_control"):
            changed = round((getattr(self, name) or 0) * self.tried[name])
            table.append([changed, self.tried[name] - changed])
        return bool(fisher_exact(table, alternative="greater").pvalue <= _CHANCE)

    @property
    def sentences(self) -> list[str]:
        """The figures in plain words. The pasting is first, unless only the removal passed."""
        name = f"“{self.label}”"

        def counted(figure: str) -> str:
            share, tried = getattr(self, figure), self.tried[figure]
            return f"{round(share * tried)} of {tried}"

        pasted = "There are no photos of other classes to paste it into."
        if self.pasted is not None:
            pasted = (
                f"Pasted into other photos, it turns {self.pasted:.0%} of them into {name} "
                f"({counted('pasted')}; random crops: {counted('pasted_control')})."
            )
        sentences = [
            pasted,
            f"It was found in {self.share:.0%} of the photos that the model calls {name} "
            f"({len(self.paths)} of {self.class_size}).",
            f"With it greyed out, {self.removed:.0%} of its photos are no longer {name} "
            f"({counted('removed')}; a random part: {counted('removed_control')}).",
        ]
        by_removal = self.confirmed and not self._beats_control("pasted")
        return sentences[::-1] if by_removal else sentences


@final
@dataclass(frozen=True)
class Audit:
    findings: Sequence[Finding]
    """The confirmed ones and then the others, each with the most suspicious first."""
    scan: ScanRun
    """Every photo's prediction and map."""
    page: Path
    too_small: Sequence[str]
    """The classes that the model gives too few photos for a search, though it gives them some."""

    def summary(self) -> dict[str, Any]:
        """The scan's: the accuracy, the commonest confusions and the files that failed."""
        return self.scan.summary()

    def __repr__(self) -> str:
        confirmed = sum(finding.confirmed for finding in self.findings)
        return f"Audit({len(self.findings)} findings, {confirmed} confirmed, {self.page})"

    def _repr_html_(self) -> str:
        return Report(self.page.read_text(encoding="utf-8"))._repr_html_()
