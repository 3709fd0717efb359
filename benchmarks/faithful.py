"""Which map is best on a model? python benchmarks/faithful.py MODEL DATASET METHOD... [--tuning]

Each photo is explained for its true class, on VOC for its first. The reddest and the bluest 15%,
40% and 70% of each map are removed, with a zero fill and with a blur. That gives the curves and
the two removal rates of `bicam evaluate` from a third of its passes, so that large models can be
compared on a CPU. Differences are paired, to the most faithful baseline. Rows are kept in --cache.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from speed import header, row
from torch import Tensor

import bicam
from bicam.datasets import cases_of, match_classes, open_dataset
from bicam.evaluation.job import CONTROLS, control_map
from bicam.methods import parse_method
from bicam.runs import digest, method_facts
from bicam.statistics import interval

SHARES = [0.15, 0.4, 0.7]
Scores = dict[str, float]


def photos(model: bicam.Model, folder: str, tuning: bool) -> Iterator[tuple[Tensor, int, Tensor]]:
    """Each input, with its class and its masks. ImageNet's first 200 photos are for tuning."""
    data = open_dataset(folder, "val", masks=True)
    if data.multi_label and tuning:
        data = open_dataset(folder, "train", masks=True)
    first = 0 if tuning or data.multi_label else 200
    cases = cases_of(data, slice(first, first + 200), every_photo=True)
    used = sorted({data.names[case.target] for case in cases})
    labels = model.infer(bicam.images.Inputs(model.blank_input()[None])).readout.labels
    classes, steps = match_classes(used, labels, {}, data.names), model.require_preprocess()
    for case in cases:
        pixels = case.input(steps)
        masks = steps.masks(case.regions(), pixels.shape[1:])
        yield pixels, classes[data.names[case.target]], torch.as_tensor(masks)


def explained(model: bicam.Model, pixels: Tensor, target: int, method: str) -> bicam.Explanation:
    name, settings = parse_method("bicam" if method in CONTROLS else method)
    result = bicam.explain(model, pixels, target=target, method=name, **settings)
    if method in CONTROLS:
        values = control_map(method, result.values.shape[2:], str(float(pixels.sum())), seed=0)
        return replace(result, values=values[None, None])
    return result


def pointing(result: bicam.Explanation, masks: Tensor) -> Scores:
    target, _, void = masks[:, None]
    return {"pointing": float(bicam.localization(result, target, void=void)["pointing"])}


def removal(
    model: bicam.Model, pixels: Tensor, results: list[bicam.Explanation], fill: str
) -> list[Scores]:
    """Maps on one grid are scored as the columns of one explanation, and share the curves' ends."""
    values = torch.cat([result.values for result in results], dim=1)
    together = replace(
        results[0], values=values, classes=results[0].classes.repeat(1, len(results))
    )
    curves = bicam.faithfulness(model, pixels, together, steps=SHARES, fill=fill)
    red, blue = curves.mif["log-odds"][0], curves.lif["log-odds"][0]
    scores = {
        "faithfulness": curves.score()[0],
        "red lowers": red[:, 1] < red[:, 0],
        "blue raises": blue[:, 1] > blue[:, 0],
    }
    return [
        {f"{name}, {fill}": float(each[column]) for name, each in scores.items()}
        for column in range(len(results))
    ]


def key_of(method: str) -> str:
    """It changes with the method's settings and version."""
    return method if method in CONTROLS else digest(method_facts(*parse_method(method)))


def measure(args: argparse.Namespace) -> dict[str, list[Scores]]:
    """Each method's scores, photo by photo."""
    model = bicam.load(args.model, dtype="bfloat16")
    path = args.cache / f"{digest([args.model, args.dataset, args.tuning])[:12]}.json"
    known = defaultdict(dict, json.loads(path.read_text()) if path.exists() else {})
    fills_of = dict.fromkeys(args.point, ()) | dict.fromkeys(args.methods, args.fills)
    table: dict[str, list[Scores]] = {method: [] for method in fills_of}
    cases = enumerate(photos(model, args.dataset, args.tuning))
    for number, (pixels, target, masks) in islice(cases, args.skip, args.skip + args.limit):
        jobs = defaultdict(list)
        for method, fills in fills_of.items():
            table[method].append(scores := known[f"{key_of(method)} {number}"])
            missing = [fill for fill in fills if f"faithfulness, {fill}" not in scores]
            if missing or not scores:
                result = explained(model, pixels, target, method)
                scores |= pointing(result, masks)
                for fill in missing:
                    jobs[fill, result.values.shape].append((scores, result))
        for (fill, _), job in jobs.items():
            found = removal(model, pixels, [result for _, result in job], fill)
            for (scores, _), new in zip(job, found, strict=True):
                scores |= new
        path.with_suffix(".new").write_text(json.dumps(known))
        path.with_suffix(".new").replace(path)
    return table


def show(table: dict[str, list[Scores]], args: argparse.Namespace) -> None:
    def column(method: str, name: str) -> np.ndarray:
        return np.array([scores[name] for scores in table[method]])

    def against_best(method: str, name: str, among: list[str]) -> str:
        baselines = [m for m in among if not m.startswith("bicam+") and m not in CONTROLS]
        own = column(method, name)
        best = max((column(m, name) for m in baselines), key=np.mean, default=own)
        return "{:.3f} ({:+.3f} ±{:.3f})".format(own.mean(), *interval(own - best))

    rates = [f"{rate}, {fill}" for rate in ("red lowers", "blue raises") for fill in args.fills]
    curves = [f"faithfulness, {fill}" for fill in args.fills]
    header(f"{args.model}, n = {len(next(iter(table.values())))}", "pointing", *curves, *rates)
    for method in table:
        cells = [against_best(method, "pointing", [*table])]
        if method in args.methods:
            cells += [against_best(method, name, args.methods) for name in curves]
            cells += [f"{column(method, name).mean():.0%}" for name in rates]
        row(f"`{method}`", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dataset", help="ImageNet or VOC")
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--point", nargs="*", default=[], help="methods to score by pointing alone")
    parser.add_argument("--fills", nargs="+", default=["zero", "blur"])
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--skip", type=int, default=0, help="leave out the first so many photos")
    parser.add_argument("--tuning", action="store_true", help="use the photos that are for tuning")
    parser.add_argument("--cache", type=Path, default=Path("runs/faithful"))
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    show(measure(arguments), arguments)
