"""Explaining one image into one row, as a job for the runner."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from bicam.explanation import Explanation, Question, explain_batch
from bicam.images import Batch, Entry, Extras, Prepared, prepare
from bicam.models import Model
from bicam.runs import PROVENANCE, Job

TOP = 5
_FLOATS, _DOUBLES = pa.list_(pa.float32()), pa.list_(pa.float64())


class Item(NamedTuple):
    number: int
    """The image's position in the source."""
    truth: Any


@dataclass
class Scanning(Job):
    model: Model
    entries: Sequence[Entry]
    extras: Extras
    method: str
    settings: dict[str, Any]
    output: int | None
    """The value that is explained; None for a classifier, whose prediction is."""
    batch_size: int

    schema = pa.schema(
        {
            "path": pa.string(),
            "true_class": pa.int32(),
            "true_label": pa.string(),
            "predicted_class": pa.int32(),
            "predicted_label": pa.string(),
            "probability": pa.float32(),
            "correct": pa.bool_(),
            "top_classes": pa.list_(pa.int32()),
            "top_labels": pa.list_(pa.string()),
            "top_probabilities": _FLOATS,
            "value": pa.float32(),
            "true_value": pa.float64(),
            "absolute_error": pa.float64(),
            "logits": _FLOATS,
            "map": pa.list_(_FLOATS),
            "pnr": pa.float32(),
            "true_map": pa.list_(_FLOATS),
            "true_pnr": pa.float32(),
            "geometry": pa.struct(
                {
                    "size": pa.list_(pa.int32()),
                    **dict.fromkeys(("view", "extent", "offset", "border"), _DOUBLES),
                }
            ),
            "error": pa.string(),
            **PROVENANCE,
        }
    )

    def read(self, item: Item) -> tuple[Prepared, Item]:
        image = self.entries[item.number].image
        return prepare(image, self.model.require_preprocess, small=False), item

    def process(self, decoded: list[tuple[Prepared, Item]]) -> list[dict[str, Any]]:
        rows = []
        for _, group in groupby(decoded, key=lambda entry: entry[0].input.shape):
            images, items = zip(*group, strict=True)
            batch = Batch.of(images, [item.number for item in items], self.extras)
            rows += self.rows(batch, [item.truth for item in items])
        return rows

    def rows(self, batch: Batch, truths: list[Any]) -> list[dict[str, Any]]:
        is_value = self.output is not None
        question = Question(classes=[self.output]) if is_value else Question(beside=truths)
        result = self.explain(batch, question)
        return [self.row(result[number], truth) for number, truth in enumerate(truths)]

    def explain(self, batch: Batch, question: Question) -> Explanation:
        return explain_batch(self.model, batch, question, self.method, self.settings, photos=False)

    def row(self, result: Explanation, truth: Any) -> dict[str, Any]:
        """Of one image, whose first map is the prediction's."""
        columns = _class_columns if self.output is None else _value_columns
        return _columns(result) | columns(result, truth)


def _pnr(result: Explanation, column: int) -> float | None:
    return float(result.pnr[0, column]) if result.signed else None


def _columns(result: Explanation) -> dict[str, Any]:
    return {
        "predicted_class": int(result.classes[0, 0]),
        "predicted_label": result.names[int(result.classes[0, 0])],
        "logits": result.logits[0].numpy(),
        "map": result.values[0, 0].tolist(),
        "pnr": _pnr(result, 0),
        "geometry": asdict(result.geometry[0]),
    }


def _class_columns(result: Explanation, true: Any) -> dict[str, Any]:
    predicted, chances = int(result.classes[0, 0]), result.probabilities[0]
    best = chances.topk(min(TOP, len(chances)))
    row = {
        "probability": float(chances[predicted]),
        "top_classes": best.indices.tolist(),
        "top_labels": [result.names[index] for index in best.indices.tolist()],
        "top_probabilities": best.values.tolist(),
    }
    if true is not None:
        row |= {"true_class": true, "true_label": result.names[true], "correct": true == predicted}
    if true not in (None, predicted):
        column = result.classes[0].tolist().index(true)
        row |= {"true_map": result.values[0, column].tolist(), "true_pnr": _pnr(result, column)}
    return row


def _value_columns(result: Explanation, true: Any) -> dict[str, Any]:
    value = float(result.scores[0, 0])
    error = None if true is None else abs(value - true)
    return {"value": value, "true_value": true, "absolute_error": error}
