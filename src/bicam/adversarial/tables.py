"""From a benchmark's rows to its tables."""

from typing import Any

import numpy as np

from bicam.adversarial.harmless import CLEAN
from bicam.statistics import Ranking

Row = dict[str, Any]
Rows = list[Row]
ByVersion = dict[str, Rows]
"""The rows of each version of the photos: clean, harmlessly changed or attacked."""
Rankings = dict[str, dict[str, Ranking]]
"""Per attack and score."""
_SIMPLE_SCORES = {"PNR": "pnr", "top probability": "confidence", "feature squeezing": "squeezing"}


def rankings_of(clean: Rows, successes: ByVersion, screened: ByVersion) -> Rankings:
    """Higher is taken as more suspicious, so an AUROC under 0.5 means that attacks lower it."""
    found: Rankings = {attack: {} for attack in successes}
    for attack, rows in successes.items():
        if attack in screened:
            both = (_column(screened[version], "detector") for version in (CLEAN, attack))
            found[attack]["detector"] = Ranking.between(*both)
        for score, name in _SIMPLE_SCORES.items():
            found[attack][score] = Ranking.between(_column(clean, name), _column(rows, name))
    return found


def score_table(rankings: Rankings) -> Rows:
    return [
        {
            "attack": attack,
            "score": score,
            "attacked": int(ranking.truth.sum()),
            "clean": int((~ranking.truth).sum()),
            "auroc": ranking.auroc,
            "aupr": ranking.average_precision,
            "detected_at_5%": ranking.detection_rate(0.05),
        }
        for attack, by_score in rankings.items()
        for score, ranking in by_score.items()
    ]


def flagged_table(screened: ByVersion, threshold: float) -> Rows:
    flags = {version: _column(rows, "detector") > threshold for version, rows in screened.items()}
    return [
        {"images": v, "n": len(each), "flagged": float(each.mean())} for v, each in flags.items()
    ]


def paper_table(clean: Rows, changed: ByVersion) -> Rows:
    before = {row["path"]: row["pnr"] for row in clean}
    return [
        _paper_row(version, np.array([row["pnr"] - before[row["path"]] for row in rows]))
        for version, rows in changed.items()
    ]


def _column(rows: Rows, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def _paper_row(version: str, change: np.ndarray) -> Row:
    """A clean photo's change from itself is exactly zero."""
    ranking = Ranking.between(np.zeros_like(change), change)
    return {
        "change": version,
        "n": len(change),
        "mean": float(change.mean()),
        "std": float(change.std()),
        "auroc": ranking.auroc,
        "aupr": ranking.average_precision,
        "youden_threshold": ranking.youden_threshold,
        "auroc_of_magnitude": Ranking.between(np.zeros_like(change), np.abs(change)).auroc,
    }
