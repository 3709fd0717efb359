"""The paper's change in PNR, read in several ways: python benchmarks/pnr.py MODEL COCO

Each photo is attacked, whether the model is right about it or not. PNR is `bicam`'s, for the class
that each image is given or for the photo's true class. A model that lacks COCO's classes has its
clean prediction for a true class. The results are kept in --cache.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL.Image import Image
from speed import header, row

import bicam
from bicam.datasets import open_dataset
from bicam.runs import digest
from bicam.statistics import Ranking, interval

ATTACKS = ("pgd", "cw", "mi-fgsm")
READINGS = ("predicted", "true")
BATCH = 4
Photo = tuple[Path, tuple[int, ...]]


def photos(model: bicam.Model, folder: str) -> list[Photo]:
    """The labelled photos of the validation split, then the training split, with their classes."""
    splits = [open_dataset(folder, split) for split in ("val", "train")]
    knows_them = model.labels == splits[0].names
    samples = [sample for data in splits for sample in data.samples if sample.classes]
    return [(sample.path, sample.classes if knows_them else ()) for sample in samples]


def measured(model: bicam.Model, batch: list[Photo]) -> list[dict]:
    """The PNR of each photo and of each attack on it. The true class is its likeliest label."""
    paths = [path for path, _ in batch]
    true = [
        max(labels, key=lambda c: logits[c], default=int(logits.argmax()))
        for (_, labels), logits in zip(batch, model.predict(paths), strict=True)
    ]

    def ratios(image: Path | Image, true_class: int) -> dict[str, float]:
        classes = [int(model.predict(image).argmax()), true_class]
        both = bicam.explain(model, image, classes=classes, method="bicam")
        return dict(zip(READINGS, both.pnr[0].tolist(), strict=True))

    found = [{"clean": ratios(*each)} for each in zip(paths, true, strict=True)]
    for kind in ATTACKS:
        for i, attacked in enumerate(bicam.attack(model, paths, kind)):
            found[i][kind] = ratios(attacked.image, true[i]) | {"fooled": attacked.fooled}
    return found


def show(results: list[dict], name: str) -> None:
    columns = "Class", "Photos", "n", "Mean change", "Median", "Deviation", "Rose in", "AUROC"
    header(name, *columns)
    for kind in ATTACKS:
        successes = [each for each in results if each[kind]["fooled"]]
        for reading in READINGS:
            for which, some in (("all", results), ("successes", successes)):
                before, after = (np.array([r[v][reading] for r in some]) for v in ("clean", kind))
                change, auroc = after - before, Ranking.between(before, after).auroc
                row(
                    kind,
                    reading,
                    which,
                    str(len(some)),
                    "{:+.2f} ±{:.2f}".format(*interval(change)),
                    f"{np.median(change):+.2f}",
                    f"{change.std():.2f}",
                    f"{(change > 0).mean():.0%}",
                    f"{auroc:.2f}",
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one from transformers, or a head trained on it")
    parser.add_argument("dataset", help="COCO")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--cache", type=Path, default=Path("runs/pnr"))
    args = parser.parse_args()
    folder = args.cache / digest(args.model)[:12]
    folder.mkdir(parents=True, exist_ok=True)
    loaded, rows = bicam.load(args.model, dtype="bfloat16"), []
    loaded.module.set_attn_implementation("eager")  # On a CPU in bfloat16, it is the faster one.
    chosen = photos(loaded, args.dataset)[: args.limit]
    for start in range(0, len(chosen), BATCH):
        some = chosen[start : start + BATCH]
        if not (kept := folder / f"{digest([str(path) for path, _ in some])[:12]}.json").exists():
            kept.write_text(json.dumps(measured(loaded, some)))
        rows += json.loads(kept.read_text())
    show(rows, args.model)
