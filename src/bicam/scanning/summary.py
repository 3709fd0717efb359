"""A scan's figures and its worst rows."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bicam.labels import Labels

Rows = Callable[..., Iterator[dict[str, Any]]]
"""`ScanRun.rows`: gives the rows with the columns that it is called with."""


def class_summary(rows: Rows, labels: Labels) -> dict[str, Any]:
    pairs = Counter(
        (row["true_class"], row["predicted_class"]) for row in rows("true_class", "predicted_class")
    )
    labelled = sum(count for (true, _), count in pairs.items() if true is not None)
    wrong = Counter({pair: n for pair, n in pairs.items() if pair[0] not in (None, pair[1])})
    return {
        "images": pairs.total(),
        "labelled": labelled,
        "mistakes": wrong.total(),
        "accuracy": 1 - wrong.total() / labelled if labelled else None,
        "confusions": [
            {"true": labels.short(true), "predicted": labels.short(predicted), "count": count}
            for (true, predicted), count in wrong.most_common(5)
        ],
    }


def value_summary(rows: Rows, output: str) -> dict[str, Any]:
    pairs = [[*row.values()] for row in rows("value", "absolute_error")]
    values, errors = np.array(pairs, float).reshape(-1, 2).T
    errors = errors[~np.isnan(errors)]
    return {
        "images": len(values),
        "labelled": len(errors),
        "output": output,
        "mean_value": float(values.mean()) if len(values) else None,
        "mean_absolute_error": float(errors.mean()) if len(errors) else None,
        "largest_errors": largest_errors(rows, 5, "value", "true_value"),
    }


def largest_errors(rows: Rows, limit: int, *columns: str) -> list[dict[str, Any]]:
    every = rows("path", *columns, "absolute_error")
    labelled = (row for row in every if row["absolute_error"] is not None)
    return heapq.nlargest(limit, labelled, key=lambda row: row["absolute_error"])


def surest_mistakes(rows: Rows, limit: int, *columns: str) -> list[dict[str, Any]]:
    every = rows("path", *columns, "correct", "probability")
    wrong = (row for row in every if row["correct"] is False)
    return heapq.nlargest(limit, wrong, key=lambda row: row["probability"])
