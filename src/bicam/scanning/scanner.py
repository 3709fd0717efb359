"""`bicam.scan`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, final

import pyarrow as pa

from bicam.datasets import ClassMap, read_class_map, read_image_list
from bicam.datasets.truth import classes_by_folder, classes_by_label
from bicam.errors import BicamError
from bicam.explanation import Explanation, Question, explain_batch, model_layout
from bicam.files import PathLike
from bicam.images import Prepared, find_images, prepare, stack
from bicam.images.reading import SUFFIXES
from bicam.methods import DEFAULT, find_method, parse_method
from bicam.models import Model, Source, load
from bicam.models.identity import identify, output_count
from bicam.runs import PROVENANCE, Job, Task, method_facts, outside, run, shard_paths, storable
from bicam.scanning.results import ScanRun

TOP = 5
_FLOATS = pa.list_(pa.float32())


@final
@dataclass
class Scanning(Job):
    model: Model
    method: str
    settings: dict[str, Any]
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
            "logits": _FLOATS,
            "map": pa.list_(_FLOATS),
            "pnr": pa.float32(),
            "true_map": pa.list_(_FLOATS),
            "true_pnr": pa.float32(),
            "geometry": pa.struct(
                {
                    "size": pa.list_(pa.int32()),
                    "view": pa.list_(pa.float64()),
                    "extent": pa.list_(pa.float64()),
                }
            ),
            "error": pa.string(),
            **PROVENANCE,
        }
    )

    def read(self, item: tuple[Path, int | None]) -> tuple[Prepared, int | None]:
        return prepare(item[0], self.model.require_preprocess, small=False), item[1]

    def process(self, decoded: list[tuple[Prepared, int | None]]) -> list[dict[str, Any]]:
        rows = []
        for _, group in groupby(decoded, key=lambda entry: entry[0].input.shape):
            items, truths = zip(*group, strict=True)
            result = explain_batch(
                self.model, stack(items), Question(beside=[*truths]), self.method, self.settings
            )
            rows += [_row(result[number], true) for number, true in enumerate(truths)]
        return rows


def _row(result: Explanation, true: int | None) -> dict[str, Any]:
    predicted, chances = int(result.classes[0, 0]), result.probabilities[0]
    best = chances.topk(min(TOP, len(chances)))
    pnr = [value if result.signed else None for value in result.pnr[0].tolist()]
    row = {
        "predicted_class": predicted,
        "predicted_label": result.names[predicted],
        "probability": float(chances[predicted]),
        "top_classes": best.indices.tolist(),
        "top_labels": [result.names[index] for index in best.indices.tolist()],
        "top_probabilities": best.values.tolist(),
        "logits": result.logits[0].numpy(),
        "map": result.values[0, 0].tolist(),
        "pnr": pnr[0],
        "geometry": asdict(result.geometry[0]),
    }
    if true is not None:
        row |= {"true_class": true, "true_label": result.names[true], "correct": true == predicted}
    if true not in (None, predicted):
        row |= {"true_map": result.values[0, 1].tolist(), "true_pnr": pnr[1]}
    return row


def scan(
    model: Source,
    source: PathLike,
    output: PathLike,
    *,
    method: str = DEFAULT,
    class_map: ClassMap = None,
    truth: bool = True,
    ray: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> ScanRun:
    """Explain every image of `source` into Parquet shards.

    A repeated call gives what a fresh one would, and computes only what is new or has changed.

    Args:
        source: A folder, or a CSV with the columns `path` and, optionally, `label`.
        output: The run's folder.
        method: A name with any settings, as in "bicam:layers=4".
        class_map: The model's class for each folder name or label, where they differ.
        truth: Whether to take true classes from folder names or the label column.
        ray: "local" or a cluster's address.
    """
    name, given = parse_method(method)
    source, chosen, mapping = Path(source).resolve(), find_method(name), read_class_map(class_map)
    if not source.is_dir() and (not source.is_file() or source.suffix.lower() in SUFFIXES):
        raise BicamError(f"{source} is neither a folder nor a CSV file")
    skipped: list[str] = []
    if source.is_dir():
        images = dict.fromkeys(find_images(source, skipped))
    else:
        images = read_image_list(source)
    if not images:
        raise BicamError(f"there are no images in {source}")
    loaded = load(model)
    example = loaded.blank_input(any_shape=True)
    if not shard_paths(output):  # Fail early. A run that goes on is spared these passes.
        model_layout(loaded, example, name)
    identity = identify(loaded)
    labels = loaded.class_names(output_count(identity))
    if not truth:
        classes: dict[Path, int | None] = dict.fromkeys(images)
    elif source.is_dir():
        classes = classes_by_folder([*images], source, labels, mapping)
    else:
        classes = classes_by_label(images, labels, mapping)
    settings = {
        "job": "scan",
        **identity,
        "task": loaded.task,
        "labels": labels.names,
        **method_facts(name, given),
    }
    notes = {"source": storable(str(source)), "class_map": mapping, "truth": truth}
    job = Scanning(loaded, name, given, loaded.batch_size(example, chosen.memory))
    tasks = [
        Task((path, true), {"path": storable(str(path))}, (str(path),), true)
        for path, true in classes.items()
    ]
    tasks.sort(key=lambda task: task.files)  # Rows are read in this order.
    outcome = run(output, job, tasks, settings, notes=notes, ray=ray, progress=progress)
    return ScanRun(output, outcome.reused, outside(output, skipped))
