"""An evaluation's rows, each with what it depends on."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from bicam.datasets import Case, Dataset
from bicam.evaluation.job import CONTROLS, STANDS_IN, Item
from bicam.files import is_path
from bicam.methods import parse_method
from bicam.runs import Task, digest, method_facts, storable


class _Described(NamedTuple):
    case: Case
    name: str
    """Within the dataset. It seeds the random control."""
    place: str
    """The name with absolute paths, as datasets may share a run's folder."""
    files: tuple[str, ...]
    annotations: str


def key_of(metric: str, method: str, place: str) -> str:
    return f"{metric}|{method}|{place}"


def tasks_of(
    data: Dataset,
    cases: Sequence[Case],
    classes: dict[int, int],
    methods: Sequence[str],
    metrics: Sequence[str],
    thresholds: Sequence[float],
) -> list[Task]:
    """A task per method or control, case and metric. `classes` are the model's for the data's."""
    described = [_describe(data, case, classes[case.target]) for case in cases]
    tasks = []
    for method in methods:
        resolved = method if method in CONTROLS else digest(method_facts(*parse_method(method)))
        own_metrics = [metric for metric in metrics if (metric, method) not in STANDS_IN]
        for case, name, place, files, annotations in described:
            for metric in own_metrics:
                key, photo = key_of(metric, method, place), storable(files[0])
                names = {"key": key, "metric": metric, "method": method, "photo": photo}
                cuts = thresholds if metric == "localization" else None
                facts = metric, resolved, annotations, name if method == "random" else None, cuts
                tasks.append(Task(Item(metric, method, name, case), names, files, facts))
    return tasks


def _describe(data: Dataset, case: Case, model_class: int) -> _Described:
    paths, target = [sample.path for sample in case.samples], data.names[case.target]
    name = " ".join([*(str(path.relative_to(data.root)) for path in paths), target])
    files = [str(path) for path in paths]
    place = " ".join([*files, target])
    facts: list[Any] = [model_class, data.multi_label]
    for sample in case.samples:
        if sample.regions is not None:
            # Drawing the regions would be slow, so they are known by what they are drawn from.
            assert isinstance(sample.regions, partial)
            sources = [*sample.regions.args, *sample.regions.keywords.values()]
            files += [os.fspath(source) for source in sources if is_path(source)]
            facts += [case.target, case.rival, [s for s in sources if not is_path(s)]]
    return _Described(case, storable(name), storable(place), tuple(files), digest(facts))
