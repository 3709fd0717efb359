"""Ranking curves and confidence intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Ranking(NamedTuple):
    """At each distinct threshold, from high to low: the hits and misses at or above it."""

    thresholds: np.ndarray
    hits: np.ndarray
    false_alarms: np.ndarray

    @classmethod
    def of(cls, scores: ArrayLike, truth: ArrayLike) -> "Ranking":
        order = np.argsort(scores)[::-1]
        ranked, hit = np.asarray(scores)[order], np.asarray(truth, bool)[order]
        last = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
        return cls(ranked[last], hit.cumsum()[last], (~hit).cumsum()[last])

    @property
    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """The false-alarm and detection rates, from (0, 0) on."""
        alarms, hits = (np.append(0, n) / max(n[-1], 1) for n in (self.false_alarms, self.hits))
        return alarms, hits

    @property
    def auroc(self) -> float:
        alarms, hits = self.roc
        return float(np.diff(alarms) @ (hits[1:] + hits[:-1]) / 2)

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.roc[1]) @ (self.hits / (self.hits + self.false_alarms)))

    @property
    def youden_threshold(self) -> float:
        alarms, hits = self.roc
        return float(self.thresholds[(hits - alarms)[1:].argmax()])

    def detection_rate(self, false_alarm_rate: float) -> float:
        alarms, hits = self.roc
        return float(hits[alarms <= false_alarm_rate].max())


def average_precision(scores: ArrayLike, truth: ArrayLike) -> float:
    return Ranking.of(scores, truth).average_precision


def interval(values: ArrayLike) -> tuple[float, float | None]:
    """The mean, and the half-width of its 95% interval by Student's t (None for one value)."""
    from scipy.special import stdtrit

    values = np.asarray(values, float)
    if len(values) < 2:
        return float(values.mean()), None
    error = values.std(ddof=1) / len(values) ** 0.5
    return float(values.mean()), float(stdtrit(len(values) - 1, 0.975) * error)
