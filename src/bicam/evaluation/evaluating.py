"""`bicam.evaluate`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from tempfile import TemporaryDirectory

from bicam.datasets import ClassMap, cases_of, match_classes, open_dataset, read_class_map
from bicam.errors import BicamError, check_choice, check_count
from bicam.evaluation.job import CONTROLS, METRICS, EvaluationJob
from bicam.evaluation.regions import THRESHOLD, Thresholds, thresholds_of
from bicam.evaluation.tables import Evaluation, summarise
from bicam.evaluation.tasks import tasks_of
from bicam.explanation import explain, model_structure
from bicam.explanation.occluding import FILLS
from bicam.files import PathLike
from bicam.images import Inputs
from bicam.methods import DEFAULT, parse_method
from bicam.models import Source, load
from bicam.models.identity import identify
from bicam.runs import digest, outside, run, task_rows


def evaluate(
    model: Source,
    dataset: PathLike,
    *,
    methods: Sequence[str] | str = (DEFAULT,),
    metrics: Sequence[str] | str | None = None,
    split: str = "val",
    photos: slice = slice(None),
    limit: int | None = None,
    steps: int | None = 14,
    fill: str = "zero",
    rank_pixels: bool = False,
    threshold: Thresholds = THRESHOLD,
    side_by_side: bool = False,
    every_photo: bool = False,
    controls: bool = True,
    class_map: ClassMap = None,
    seed: int = 0,
    output: PathLike | Callable[[str], PathLike] | None = None,
    batch_size: int | None = None,
    ray: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Compare methods, and three controls, on the true classes of a dataset.

    Args:
        methods: Names, each with any settings, as in "bicam:layers=4,temperature=1". The first
            is the one that the others are compared with.
        metrics: Of "faithfulness", "removal", "localization" and "sanity". By default the first
            two, and the third where the dataset has boxes or masks.
        photos: Which of the split's photos to use.
        limit: Use only the first so many cases: photos, or pairs on VOC and COCO.
        steps: Removal steps per curve; None for one patch at a time.
        fill: What replaces a removed patch: "zero", "black" or "blur".
        rank_pixels: Remove the pixels of the upsampled map, not whole patches.
        threshold: Where localization cuts a map that is scaled from 0 to 1. Any further ones
            add scores such as `iou_at_0.3`.
        side_by_side: Join neighbouring photos of different classes, each the other's rival.
        every_photo: On VOC and COCO, take each photo once, for its first class, not pairs.
        controls: False leaves them out. Their curves cost as much as two methods'.
        class_map: The model's class for each of the dataset's names, where they differ.
        output: The run's folder. A later call with it computes only what is new or changed.
            A function is given a digest of the settings, and returns the folder.
        batch_size: Images per forward pass. A method that needs more memory takes fewer.
        ray: "local" or a cluster's address.
    """
    methods = [*dict.fromkeys([methods] if isinstance(methods, str) else methods)]
    if not methods:
        raise BicamError("methods is empty")
    parsed = [parse_method(method) for method in methods]
    check_choice("fill", fill, FILLS)
    thresholds = thresholds_of(threshold)
    for name, value, least in (
        ("limit", limit, 1),
        ("steps", steps, 2),
        ("batch_size", batch_size, 1),
    ):
        if value is not None:
            check_count(name, value, least)
    data = open_dataset(dataset, split, masks=True)
    annotated = data.samples[0].regions is not None
    usual = ["faithfulness", "removal"]
    if annotated:
        usual.append("localization")
    metrics = [metrics] if isinstance(metrics, str) else metrics or usual
    metrics = [*dict.fromkeys(metrics)]
    for metric in metrics:
        check_choice("metric", metric, METRICS)
    if "localization" in metrics and not annotated:
        raise BicamError(f"localization needs boxes or masks, and {dataset} has class folders")
    if not (cases := cases_of(data, photos, side_by_side, every_photo)[:limit]):
        raise BicamError(f"the chosen photos of {dataset} give nothing to evaluate")

    loaded = load(model)
    blank = loaded.blank_input()
    readout = model_structure(loaded, Inputs(blank[None]), "bicam").readout
    loaded = loaded.as_classifier(readout, "evaluate, unlike faithfulness(),")
    example = explain(loaded, blank, method="bicam")  # The controls are drawn on its grid.
    for name, _ in parsed:
        model_structure(loaded, Inputs(blank[None]), name)
    mapping = read_class_map(class_map)
    used = {case.target for case in cases}
    matched = match_classes(
        sorted(data.names[i] for i in used), readout.labels, mapping, data.names
    )
    job = EvaluationJob(
        loaded,
        {index: matched[data.names[index]] for index in used},
        tuple(example.values.shape[2:]),
        boxes=not data.multi_label,
        thresholds=thresholds,
        steps=steps,
        fill=fill,
        rank_pixels=rank_pixels,
        seed=seed,
        batch_size=batch_size or loaded.batch_size(blank),
    )
    methods += CONTROLS if controls else ()
    tasks = tasks_of(data, cases, job.classes, methods, metrics, thresholds)
    settings = {
        "job": "evaluate",
        **identify(loaded).fields,
        "task": example.task,
        "steps": steps,
        "fill": fill,
        "rank_pixels": rank_pixels,
        "seed": seed,
    }
    if callable(output):  # The behaviour's rounding varies, so it names no folder.
        output = output(digest(settings | {"behaviour": None})[:8])
    with TemporaryDirectory() if output is None else nullcontext(output) as folder:
        outcome = run(folder, job, tasks, settings, ray=ray, progress=progress)
        rows, skipped = task_rows(folder, tasks), outside(folder, data.skipped)
    only_correct = job.boxes and not side_by_side
    result = summarise(rows, metrics, methods, only_correct, outcome.failed, output)
    return replace(result, reused=outcome.reused, total=outcome.total, skipped=skipped)
