"""`bicam attack` and `bicam detect`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bicam.cli.destinations import check_folder, named_after
from bicam.cli.options import (
    AsJson,
    BatchSize,
    ClassMap,
    ModelFlags,
    OneMethod,
    PhotoRange,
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
    say_skipped,
    say_table,
    status_after,
)
from bicam.files import check_output, save_records

Photos = Annotated[list[Path], Argument(metavar="IMAGE...", help="Files or folders.")]


@with_model
def attack(
    flags: ModelFlags,
    images: Photos,
    output: Annotated[
        Path, Option("--output", "-o", help="A folder for the images and figures.")
    ] = Path(),
    kind: Annotated[str, Option("--attack", help="pgd, cw, mi-fgsm, fgsm or adaptive.")] = "pgd",
    budget: Annotated[
        int, Option(min=1, max=255, help="The most that a pixel changes, of 255; not for cw.")
    ] = 8,
    steps: Annotated[
        int | None, Option(min=1, help="Not for fgsm. [default: 10; 50 for cw, 30 for adaptive]")
    ] = None,
    method: OneMethod = "bicam+",
    seed: Seed = 0,
    batch_size: BatchSize = None,
    as_json: AsJson = False,
) -> int:
    """Write images that change the prediction, and draw their maps beside the clean ones."""
    from bicam.adversarial import attack_each
    from bicam.drawing import save_figure
    from bicam.images import list_images
    from bicam.labels import short as without_synonyms
    from bicam.methods import parse_method

    name, settings = parse_method(method)
    skipped: list[str] = []
    paths = list_images(images, skipped)
    check_folder(output)
    model = flags.load()
    reports: list[dict[str, Any]] = []
    failures: list[str] = []
    with progress_bar("attacking") as progress:
        for result in attack_each(
            model,
            paths,
            kind,
            budget=budget,
            steps=steps,
            seed=seed,
            batch_size=batch_size,
            failures=failures,
        ):
            if not result.fooled:
                knob = {"cw": "--steps", "fgsm": "--budget"}.get(kind, "--budget or --steps")
                failures.append(
                    f"{result.source}: {kind} did not change the prediction; raise {knob}"
                )
                continue
            image = named_after(result.source, output, kind)
            figure = named_after(image, output)
            drawn = result.plot(model, method=name, **settings)
            result.save(image)
            save_figure(drawn, figure)
            reports.append(
                {
                    "image": result.source,
                    "before": result.before,
                    "after": result.after,
                    "output": image,
                    "figure": figure,
                }
            )
            progress(len(reports) + len(failures), len(paths))
    say_model(model, as_json)
    say_skipped(skipped, as_json)
    if as_json:
        say_json(reports)
    else:
        short: Any = str if model.prompts else without_synonyms
        for r in reports:
            say(
                f"{r['image']}: {short(r['before'])} -> {short(r['after'])}; wrote {r['output']}, "
                f"{r['figure']}"
            )
    return status_after(failures)


@with_model
def fit(
    flags: ModelFlags,
    images: Photos,
    output: Annotated[Path, Option("--output", "-o", help="The detector's .safetensors file.")],
    photos: PhotoRange = None,
    false_alarm_rate: Annotated[float, Option(help="The most to flag of harmless images.")] = 0.05,
    seed: Annotated[
        int | None, Option(min=0, help="Only to repeat a fit. [default: a new secret]")
    ] = None,
    batch_size: BatchSize = None,
) -> int:
    """Calibrate a detector on a few hundred clean images."""
    from bicam.adversarial import Detector
    from bicam.images import list_images

    skipped: list[str] = []
    paths = list_images(images, skipped)[photo_slice(photos)]
    check_output(output, [*images, flags.weights, flags.labels], "detector")
    model = flags.load()
    failures: list[str] = []
    with progress_bar("fitting") as progress:
        detector = Detector.fit(
            model,
            paths,
            false_alarm_rate=false_alarm_rate,
            seed=seed,
            batch_size=batch_size,
            progress=progress,
            failures=failures,
        )
    detector.save(output)
    say_model(model)
    say_skipped(skipped)
    say(
        f"threshold {detector.threshold:.3f} for at most {false_alarm_rate:.1%} false alarms, "
        f"from {len(paths) - len(failures)} images"
    )
    say(f"wrote {output}")
    return status_after(failures)


@with_model
def score(
    flags: ModelFlags,
    images: Photos,
    detector: Annotated[Path, Option("--detector", "-d", help="From bicam detect fit.")],
    table: Table = None,
    batch_size: BatchSize = None,
    as_json: AsJson = False,
) -> int:
    """Score images; higher is more suspicious."""
    from bicam.adversarial import Detector
    from bicam.images import list_images

    skipped: list[str] = []
    paths = list_images(images, skipped)
    check_outputs(table, None, [flags.labels])
    model = flags.load()
    screen = Detector.load(detector, model)
    failures: list[str] = []
    with progress_bar("scoring") as progress:
        records = [
            {"image": source, "score": value, "flagged": value > screen.threshold}
            for source, value in screen.scored(
                paths, batch_size=batch_size, progress=progress, failures=failures
            )
        ]
    if table:
        save_records(table, records)
    say_model(model, as_json)
    say_skipped(skipped, as_json)
    if as_json:
        say_json(records)
    else:
        for record in records:
            say(
                f"{record['score']:8.3f}  {'FLAGGED' if record['flagged'] else 'ok':7}  "
                f"{record['image']}"
            )
        say(
            f"{sum(bool(r['flagged']) for r in records)} of {len(records)} are above the threshold "
            f"{screen.threshold:.3f}"
        )
    return status_after(failures)


@with_model
def benchmark(
    flags: ModelFlags,
    dataset: Annotated[Path, Argument(help="ImageNet, VOC, COCO or class folders.")],
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="RUN", help="A folder that caches the attacked images."),
    ],
    detector: Annotated[
        Path | None, Option("--detector", "-d", help="From bicam detect fit, on other photos.")
    ] = None,
    attacks: Annotated[
        list[str] | None,
        Option(
            "--attack",
            help="pgd, cw, mi-fgsm, fgsm or adaptive, with any budget, as in pgd:2. Repeatable. "
            "[default: the first three]",
        ),
    ] = None,
    split: Split = "val",
    photos: PhotoRange = None,
    limit: Annotated[
        int | None, Option(min=1, help="Attack only so many correctly classified photos.")
    ] = None,
    class_map: ClassMap = None,
    table: Table = None,
    plot: Annotated[Path | None, Option(help="Draw the ROC curves to this file.")] = None,
    seed: Seed = 0,
    batch_size: BatchSize = None,
    as_json: AsJson = False,
) -> int:
    """Attack a dataset's photos, and measure how well each score tells them from clean ones."""
    from bicam.adversarial import Detector, benchmark
    from bicam.drawing import save_figure

    check_outputs(table, plot, [dataset, class_map, flags.labels])
    chosen, model = photo_slice(photos), flags.load()
    screen = Detector.load(detector, model) if detector else None
    with progress_bar("benchmarking") as progress:
        result = benchmark(
            model,
            dataset,
            output,
            detector=screen,
            attacks=attacks,
            split=split,
            photos=chosen,
            limit=limit,
            class_map=class_map,
            seed=seed,
            batch_size=batch_size,
            progress=progress,
        )
    if table:
        save_records(
            table, [{"table": name} | row for name, rows in result.tables.items() for row in rows]
        )
    if plot:
        save_figure(result.plot(), plot)
    say_model(model, as_json)
    say_reused(f"{result.reused} of {result.total} rows", result.skipped, as_json)
    if as_json:
        say_json(result.tables)
    else:
        for title, rows in result.tables.items():
            say(title)
            say_table(
                list(rows[0]),
                ([f"{v:.3f}" if isinstance(v, float) else v for v in row.values()] for row in rows),
            )
            say()
    return status_after(result.failed)
