"""Ranking curves and confidence intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Ranking(NamedTuple):
    """Scores, with which of them should be high. There must be some of both kinds."""

    scores: np.ndarray
    truth: np.ndarray

    @classmethod
    def of(cls, scores: ArrayLike, truth: ArrayLike) -> Ranking:
        return cls(np.asarray(scores), np.asarray(truth, bool))

    @classmethod
    def between(cls, low: np.ndarray, high: np.ndarray) -> Ranking:
        """From the scores that should be low, and those that should be high."""
        return cls(np.append(low, high), np.arange(len(low) + len(high)) >= len(low))

    def _curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        from sklearn.metrics import roc_curve

        return roc_curve(self.truth, self.scores, drop_intermediate=False)

    @property
    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """The false-alarm and detection rates, from (0, 0) on."""
        return self._curve()[:2]

    @property
    def auroc(self) -> float:
        from sklearn.metrics import auc

        return float(auc(*self.roc))

    @property
    def average_precision(self) -> float:
        return average_precision(self.scores, self.truth)

    @property
    def youden_threshold(self) -> float:
        alarms, hits, thresholds = (values[1:] for values in self._curve())  # The first flags none.
        return float(thresholds[(hits - alarms).argmax()])

    def detection_rate(self, false_alarm_rate: float) -> float:
        alarms, hits = self.roc
        return float(hits[alarms <= false_alarm_rate].max())


def average_precision(scores: ArrayLike, truth: ArrayLike) -> float:
    """Zero where there is nothing to find."""
    from sklearn.metrics import average_precision_score

    truth = np.asarray(truth, bool)
    return float(average_precision_score(truth, scores)) if truth.any() else 0.0


def interval(values: ArrayLike) -> tuple[float, float | None]:
    """The mean, and the half-width of its 95% interval by Student's t (None for one value)."""
    from scipy.special import stdtrit

    values = np.asarray(values, float)
    if len(values) < 2:
        return float(values.mean()), None
    error = values.std(ddof=1) / len(values) ** 0.5
    return float(values.mean()), float(stdtrit(len(values) - 1, 0.975) * error)
