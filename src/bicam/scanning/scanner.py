"""`bicam.scan`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, final

from bicam.datasets import ClassMap, read_class_map
from bicam.errors import BicamError, check_count
from bicam.explanation import model_structure
from bicam.files import PathLike
from bicam.images import Extras, Images, Inputs, Progress, read_extras, rows_of
from bicam.methods import DEFAULT, find_method, parse_method
from bicam.models import MULTI_LABEL, ONE_OUTPUT, REGRESSION, Model, Readout, Source, load
from bicam.models.identity import identify
from bicam.runs import Task, method_facts, outside, run, shard_paths, storable
from bicam.scanning.job import Item, Scanning
from bicam.scanning.results import ScanRun
from bicam.scanning.sources import Collection, Described, values_digest
from bicam.scanning.truths import are_values, true_classes, true_values


def scan(
    model: Source,
    source: Images,
    output: PathLike,
    *,
    method: str = DEFAULT,
    class_map: ClassMap = None,
    truth: bool = True,
    target: Any = None,
    inputs: Extras | None = None,
    batch_size: int | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
) -> ScanRun:
    """Explain every image of `source` into Parquet shards.

    A repeated call gives what a fresh one would, and computes only what is new or has changed.

    Args:
        source: A folder; a CSV with the columns `path` and, optionally, `label`; or a list, a
            `Dataset`, a `DataLoader` or a Hugging Face dataset of images, with or without labels.
        output: The run's folder.
        method: A name with any settings, as in "bicam:layers=4".
        class_map: The model's class for each folder name or label, where they differ.
        truth: Whether to take true classes or values from folder names or labels.
        target: Which output to explain, of a regression that has several.
        inputs: The other arguments of the model's `forward`, with one row per image.
        batch_size: Images per pass.
        ray: "local" or a cluster's address.
    """
    planned = plan_scan(
        model, source, output, method, class_map, truth, inputs, batch_size, target=target
    )
    return planned.run(ray, progress)


@final
@dataclass(frozen=True)
class ScanPlan:
    """A scan whose arguments have been checked. Nothing is written before `run`."""

    output: PathLike
    job: Scanning
    readout: Readout
    images: Sequence[Described]
    tasks: Sequence[Task]
    settings: dict[str, Any]
    notes: dict[str, Any]
    skipped: Sequence[str]

    def run(self, ray: str | None, progress: Progress | None) -> ScanRun:
        output, job, notes = self.output, self.job, self.notes
        done = run(output, job, self.tasks, self.settings, notes=notes, ray=ray, progress=progress)
        skipped, keys = outside(output, self.skipped), [image.key for image in self.images]
        return ScanRun(output, done.reused, skipped, job.entries, job.extras, keys)


def plan_scan(
    model: Source,
    source: Images,
    output: PathLike,
    method: str,
    class_map: ClassMap,
    truth: bool,
    inputs: Extras | None,
    batch_size: int | None,
    *,
    target: Any = None,
    needs_classes: str | None = None,
) -> ScanPlan:
    """From the arguments of `scan`. `needs_classes` names any work that takes no values."""
    name, given = parse_method(method)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    mapping, collection = read_class_map(class_map), Collection.open(source)
    extras, images = read_extras(inputs, len(collection.entries)), collection.describe()
    loaded = load(model)
    example = Inputs(loaded.example(collection.entries[0].image)[None], rows_of(extras, [0]))
    identity = identify(loaded, example)
    if needs_classes:
        loaded = loaded.as_classifier(identity.readout, needs_classes)
    elif identity.readout.as_it_is:
        loaded = _with_task(loaded, identity.readout, collection, images if truth else [], mapping)
    if identity.readout.as_it_is:
        identity = identify(loaded, example)
    if not shard_paths(output):  # Fail early. A run that goes on is spared these passes.
        model_structure(loaded, example, name)

    readout = identity.readout
    explained = _explained_output(readout, target)
    truths: Sequence[Any] = [None] * len(images)
    if truth and explained is not None:
        truths = true_values(collection, images, explained, readout.names)
    elif truth:
        truths = true_classes(collection, images, readout.labels, bool(loaded.labels), mapping)
    settings = {
        "job": "scan",
        **identity.fields,
        "task": readout.task,
        "labels": readout.names,
        "synonyms": readout.labels.synonyms,
        "target": explained,
        **method_facts(name, given),
    }
    place = storable(str(collection.place)) if collection.place else None
    notes = {"source": place, "class_map": mapping, "truth": truth}
    size = batch_size or loaded.batch_size(example.pixels[0], find_method(name).cost(given).memory)
    job = Scanning(loaded, collection.entries, extras, name, given, explained, size)
    tasks = _tasks(images, truths, extras)
    return ScanPlan(output, job, readout, images, tasks, settings, notes, collection.skipped)


def _with_task(
    model: Model,
    readout: Readout,
    collection: Collection,
    labelled: Sequence[Described],
    mapping: dict[str, Any],
) -> Model:
    """One output with no stated task is a value, unless the data gives it classes."""
    has_classes = (
        labelled
        and not are_values(labelled)
        and any(
            c is not None for c in true_classes(collection, labelled, readout.labels, True, mapping)
        )
    )
    is_value = readout.task == ONE_OUTPUT and not has_classes
    return replace(model, stated_task=REGRESSION if is_value else MULTI_LABEL)


def _explained_output(readout: Readout, target: Any) -> int | None:
    if readout.task != REGRESSION:
        readout.require_classes("a scan")
        if target is not None:
            raise BicamError(
                "target chooses among a regression's outputs, and this model has classes"
            )
        return None
    if target is None and len(readout.names) > 1:
        raise BicamError(
            f"a scan explains one of the model's {len(readout.names)} values: give target (--class)"
        )
    return readout.labels.find(target or 0)


def _tasks(images: Sequence[Described], truths: Sequence[Any], extras: Extras) -> list[Task]:
    tasks: dict[str, Task] = {}
    for number, (image, true) in enumerate(zip(images, truths, strict=True)):
        own = {name: values_digest(row) for name, row in rows_of(extras, [number]).items()}
        files = (image.file,) if image.file else ()
        task = Task(Item(number, true), {"path": image.key}, files, (true, image.pixels, own))
        if tasks.setdefault(image.key, task).facts != task.facts:
            raise BicamError(f"{image.key} is listed twice, with other labels or inputs")
    return [tasks[key] for key in sorted(tasks)]  # Rows are read in this order.
