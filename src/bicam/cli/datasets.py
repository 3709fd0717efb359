"""`bicam scan`, `bicam evaluate` and `bicam train`."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bicam.cli.options import (
    AsJson,
    BatchSize,
    ClassMap,
    Methods,
    ModelFlags,
    OneMethod,
    PhotoRange,
    Ray,
    Seed,
    Split,
    Table,
    check_outputs,
    photo_slice,
    with_model,
)
from bicam.cli.output import (
    progress_bar,
    say,
    say_json,
    say_model,
    say_reused,
    say_table,
    status_after,
)
from bicam.errors import BicamError, check_choice

Photos = Annotated[
    Path,
    Argument(
        metavar="FOLDER", help="A folder, or a CSV with the columns path and, optionally, label."
    ),
]


@with_model
def scan(
    flags: ModelFlags,
    source: Photos,
    output: Annotated[Path, Option("--output", "-o", metavar="RUN", help="The run's folder.")],
    method: OneMethod = "bicam+",
    class_map: ClassMap = None,
    truth: Annotated[
        bool, Option(help="Take true classes or values from folder names or the label column.")
    ] = True,
    target: Annotated[
        str | None, Option("--class", "-c", help="Which output, of a regression with several.")
    ] = None,
    report: Annotated[
        Path | None, Option(help="Write an HTML report of the worst mistakes.")
    ] = None,
    mean_maps: Annotated[
        Path | None, Option(help="Draw each class's mean map to this file.")
    ] = None,
    batch_size: BatchSize = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> int:
    """Explain a whole dataset into Parquet. The same command redoes only what changed."""
    from bicam.drawing import save_figure
    from bicam.scanning import scan
    from bicam.viewer import check_page

    check_outputs(None, mean_maps, [source])
    if report:
        check_page(report)
    if any(output.resolve() in path.resolve().parents for path in (report, mean_maps) if path):
        raise BicamError(f"{output} holds Parquet files only: put the pictures outside it")
    model = flags.load()
    with progress_bar("scanning") as progress:
        run = scan(
            model,
            source,
            output,
            method=method,
            class_map=class_map,
            truth=truth,
            target=target,
            batch_size=batch_size,
            ray=ray,
            progress=progress,
        )
    summary = run.summary()
    written = [output]
    if mean_maps and summary["images"]:
        save_figure(run.plot_mean_maps(), mean_maps)
        written.append(mean_maps)
    if report and (summary.get("mistakes") or summary.get("largest_errors")):
        with progress_bar("reporting") as progress:
            run.report(model, report, progress=progress)
        written.append(report)
    say_model(model, as_json, run.settings["task"])
    total = summary["images"] + len(summary["failed"])
    say_reused(f"{run.reused} of {total} rows", run.skipped, as_json)
    if as_json:
        say_json(summary | {"reused": run.reused, "skipped": run.skipped, "written": written})
        return status_after(summary["failed"])
    say(f"{summary['images']} images, {len(summary['failed'])} unreadable")
    if "mean_value" in summary:
        _say_values(summary)
    else:
        say_classes(summary, bool(model.labels))
    if report and report not in written:
        say("no mistakes, so no report")
    say(f"wrote {', '.join(map(str, written))}")
    return status_after(summary["failed"])


def say_classes(summary: dict[str, Any], is_named: bool) -> None:
    """`is_named` says whether the model knows its classes' names."""
    if summary["labelled"]:
        say(
            f"{summary['mistakes']} mistakes in {summary['labelled']} labelled: accuracy "
            f"{summary['accuracy']:.1%}"
        )
    elif not is_named:
        say("no true classes: the model's classes have no names (see --labels)")
    else:
        say("no true classes: no label or folder name is one of the model's (see --class-map)")
    for mix in summary["confusions"]:
        say(f"  {mix['count']} x {mix['true']} -> {mix['predicted']}")


def _say_values(summary: dict[str, Any]) -> None:
    if summary["images"]:
        say(f"{summary['output']}: mean {summary['mean_value']:.4g}")
    if not summary["labelled"]:
        return say("no true values: give a list with the columns path and label")
    say(f"{summary['labelled']} labelled: mean absolute error {summary['mean_absolute_error']:.4g}")
    for row in summary["largest_errors"]:
        say(f"  {row['value']:.4g} for {row['true_value']:.4g}: {row['path']}")


@with_model
def evaluate(
    flags: ModelFlags,
    dataset: Annotated[Path, Argument(help="ImageNet, VOC, COCO or class folders.")],
    methods: Methods = None,
    metrics: Annotated[
        list[str] | None,
        Option(
            "--metric",
            help="faithfulness, removal, localization or sanity. Repeatable. [default: the first "
            "three]",
        ),
    ] = None,
    split: Split = "val",
    photos: PhotoRange = None,
    limit: Annotated[
        int | None, Option(min=1, help="Only the first so many photos, or pairs on VOC and COCO.")
    ] = None,
    steps: Annotated[
        int, Option(min=0, help="Removal steps per curve; 0 for one patch at a time.")
    ] = 14,
    fill: Annotated[str, Option(help="What replaces a patch: zero, black or blur.")] = "zero",
    rank_pixels: Annotated[
        bool, Option("--rank-pixels", help="Remove pixels, not patches.")
    ] = False,
    thresholds: Annotated[
        list[float] | None,
        Option(
            "--threshold",
            help="Where localization cuts a map, from 0 to 1. Repeat it to compare. [default: 0.5]",
        ),
    ] = None,
    side_by_side: Annotated[
        bool, Option("--side-by-side", help="Join photos in twos, each the other's rival.")
    ] = False,
    every_photo: Annotated[
        bool, Option("--every-photo", help="On VOC and COCO: each photo's first class, not pairs.")
    ] = False,
    controls: Annotated[
        bool, Option(help="Also score a random map, a centre blob and the whole image.")
    ] = True,
    class_map: ClassMap = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="RUN",
            help="The run's folder, to go on from later. [default: one under runs/]",
        ),
    ] = None,
    table: Table = None,
    plot: Annotated[Path | None, Option(help="Draw the faithfulness curves to this file.")] = None,
    seed: Seed = 0,
    batch_size: BatchSize = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> int:
    """Compare methods by faithfulness and localization, with controls and intervals."""
    from bicam.drawing import save_figure
    from bicam.evaluation import evaluate
    from bicam.evaluation.regions import THRESHOLD
    from bicam.methods import DEFAULT

    check_outputs(table, plot, [dataset, class_map, flags.labels])
    if plot and "faithfulness" not in (metrics or ["faithfulness"]):
        raise BicamError("--plot draws the faithfulness curves: add --metric faithfulness")
    chosen, model = photo_slice(photos), flags.load()
    with progress_bar("evaluating") as progress:
        result = evaluate(
            model,
            dataset,
            methods=methods or [DEFAULT],
            metrics=metrics,
            split=split,
            photos=chosen,
            limit=limit,
            steps=steps or None,
            fill=fill,
            rank_pixels=rank_pixels,
            threshold=thresholds or THRESHOLD,
            side_by_side=side_by_side,
            every_photo=every_photo,
            controls=controls,
            class_map=class_map,
            seed=seed,
            output=output or (lambda digest: Path("runs", f"evaluate-{digest}")),
            batch_size=batch_size,
            ray=ray,
            progress=progress,
        )
    say_model(model, as_json)
    say_reused(f"{result.reused} of {result.total} rows", result.skipped, as_json)
    if as_json:
        say_json(result.records)
    else:
        for metric, records in groupby(result.records, key=lambda record: record["metric"]):
            _say_metric(metric, list(records))
    if table:
        result.save(table)
    if plot:
        save_figure(result.plot(), plot)
    if not as_json:
        say(f"wrote {', '.join(str(path) for path in (result.folder, table, plot) if path)}")
    return status_after(result.failed)


def _say_metric(metric: str, records: list[dict[str, Any]]) -> None:
    def cell(record: dict[str, Any] | None, value: str, margin: str, sign: str = "") -> str:
        if record is None or record[value] is None:
            return "-"
        return f"{record[value]:{sign}.3f}" + (
            "" if record[margin] is None else f" ±{record[margin]:.3f}"
        )

    methods, scores = (list(dict.fromkeys(r[key] for r in records)) for key in ("method", "score"))
    found = {(record["method"], record["score"]): record for record in records}
    say(f"{metric}: n = {records[0]['n']}, with 95% intervals")
    for start in range(0, len(scores), 5):
        some = scores[start : start + 5]
        rows = [[m, *(cell(found.get((m, s)), "mean", "margin") for s in some)] for m in methods]
        main = next(
            (s for s in ("faithfulness", "iou", "pointing", "negative_iou") if s in some), some[-1]
        )
        for row in rows:
            row.append(cell(found.get((row[0], main)), "difference", "difference_margin", "+"))
        say_table(["method", *some, f"{main} - first (paired)"], rows)
        say()


@with_model
def train(
    flags: ModelFlags,
    kind: Annotated[str, Argument(metavar="head|tscam|shapley")],
    data: Annotated[Path, Option(help="Class folders, ImageNet, VOC or COCO.")],
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the model.")],
    epochs: Annotated[
        int | None, Option(min=1, help="[default: 50 on a frozen backbone, else 5]")
    ] = None,
    finetune: Annotated[
        bool, Option("--finetune", help="With head, train the whole model.")
    ] = False,
    learning_rate: Annotated[
        float | None, Option(help="[default: 1e-3 on a frozen backbone, else 1e-4]")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Photos per step.")] = 16,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> int:
    """Fit a head, TS-CAM or ViT-Shapley. The same command goes on where it stopped."""
    from bicam.training import KINDS, train

    check_choice("the kind of training", kind, KINDS)
    check_choice("--dtype", flags.dtype or "float32", ("float32", "bfloat16"))
    model = replace(flags, dtype=None).load(headless=True)
    with progress_bar("training") as progress:
        report = train(
            kind,
            model,
            data,
            output,
            epochs=epochs,
            finetune=finetune,
            learning_rate=learning_rate,
            batch_size=batch_size,
            mixed_precision=flags.dtype == "bfloat16",
            seed=seed,
            progress=progress,
        )
    say_model(model, as_json, report["task"])
    stages = [f"{count} {stage} epochs" for stage, count in report["reused_epochs"].items()]
    say_reused(", ".join(stages) or "0 epochs", report["skipped"], as_json)
    if as_json:
        say_json(report)
        return status_after(report["failed"])
    score = "mAP" if "mAP" in report else "accuracy"
    say(
        f"{score} {report[score]:.3f} on {report['held_out_photos']} held-out photos, after "
        f"{report['epochs']} epochs on {report['train_photos']} ({report['seconds']} s)"
    )
    say(f"wrote {output}")
    return status_after(report["failed"])
