"""Whether `audit` finds a planted cue: python benchmarks/audit.py IMAGENETTE MODELS [--tune]

Each run fine-tunes DeiT-Tiny with one cue in one class, and audits it on other photos. The models
are kept in the folder MODELS. `--tune` audits spare training photos, not the validation ones.
"""

import argparse
import copy
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from audit_cues import (
    CUES,
    LABELS,
    PREPROCESS,
    photos_of,
    planted,
    pretrained,
    stamped,
    trained,
)
from speed import header, row

import bicam

TRAINING_PHOTOS, STRAYS = 60, 6
"""Of each class."""
LEARNT = 0.15


class Run(NamedTuple):
    cue: str | None
    share: float
    target: int
    seed: int


def runs(seed: int) -> list[Run]:
    """Each cue and share has a class of its own, drawn by lot."""
    targets = Random(seed).sample(range(len(LABELS)), len(LABELS))
    pairs = zip(product(CUES, (0.3, 0.8)), targets, strict=True)
    return [Run(cue, share, target, seed) for (cue, share), target in pairs]


def model_for(run: Run, data: Path, models: Path) -> bicam.Model:
    file = models / f"{'-'.join(map(str, run))}.pt"
    if not file.exists():
        classes = [photos[:TRAINING_PHOTOS] for photos in photos_of(data / "train")]
        net = trained(classes, run.cue, run.share, run.target, STRAYS, run.seed)
        models.mkdir(parents=True, exist_ok=True)
        torch.save(net.state_dict(), file)
    net = copy.deepcopy(pretrained())
    net.load_state_dict(torch.load(file))
    return bicam.load(net, preprocess=PREPROCESS, labels=LABELS)


def audited(run: Run, model: bicam.Model, classes: list, output: Path | str) -> tuple[list, list]:
    """The findings, and each photo's layer with the cue, or None. The audit gets no labels."""
    photos, layers = [], []
    for number, own in enumerate(classes):
        share = run.share * (number == run.target)
        marked, marks = planted(own, run.cue, share, Random(run.seed))
        photos += marked
        layers += marks
    return bicam.audit(model, photos, output).findings, layers


def turned(run: Run, model: bicam.Model, classes: list) -> float:
    """Of the other classes' photos that were not given the class, those that the cue turns."""
    random = Random(run.seed)
    others = [photo for n, own in enumerate(classes) if n != run.target for photo in own[:10]]
    others = [
        photo
        for photo, logits in zip(others, model.predict(others), strict=True)
        if logits.argmax() != run.target
    ]
    logits = model.predict([stamped(photo, CUES[run.cue](random)) for photo in others])
    return float((logits.argmax(1) == run.target).float().mean())


def on_the_cue(finding, layers: list) -> list[bool]:
    """For each example, whether at least half of the pattern's patches touch the cue."""

    def patches(mask: np.ndarray) -> np.ndarray:
        return mask.reshape(14, len(mask) // 14, 14, -1).any((1, 3))

    hits = []
    for example, mask in zip(finding.examples, finding.masks, strict=True):
        layer = layers[int(example.path.removeprefix("#"))]
        hits.append(bool(layer) and patches(np.array(layer)[..., 3])[patches(mask)].mean() >= 0.5)
    return hits


def rank_of(run: Run, findings: list, layers: list) -> int | None:
    """That of the first finding of the right class with most of its examples on the cue."""
    for rank, finding in enumerate(findings, 1):
        if finding.target == run.target and np.mean(on_the_cue(finding, layers)) > 0.5:
            return rank
    return None


def cues_found(finding, layers: list) -> str:
    """How many of the photos with the cue its share counts, and how many without."""
    right = sum(bool(layers[int(path.removeprefix("#"))]) for path in finding.paths)
    return f"{right} of {sum(map(bool, layers))} (+{len(finding.paths) - right})"


def figures(finding) -> list[str]:
    return [
        f"{finding.share:.0%}",
        f"{finding.pasted:.0%} ({finding.pasted_control:.0%})",
        f"{finding.tightness:.2f}",
        "yes" if finding.confirmed else "no",
    ]


def main(data: Path, models: Path, tune: bool, seed: int) -> None:
    classes = photos_of(data / "val")
    if tune:
        classes = [photos[-20:] for photos in photos_of(data / "train")]
    about = "Share", "Pasted (control)", "Tightness", "Confirmed"
    header("Cue", "In", "Class", "It turns", "Rank", "Examples on it", "Cues found", *about)
    ranks = []
    for run in runs(seed):
        model = model_for(run, data, models)
        with TemporaryDirectory() as output:
            findings, layers = audited(run, model, classes, output)
        rate, rank, found = turned(run, model, classes), rank_of(run, findings, layers), ["-"] * 7
        if rank:
            finding = findings[rank - 1]
            hits = on_the_cue(finding, layers)
            found = [str(rank), f"{sum(hits)} of {len(hits)}", cues_found(finding, layers)]
            found += figures(finding)
        row(run.cue, f"{run.share:.0%}", LABELS[run.target], f"{rate:.0%}", *found)
        ranks += [rank] * (rate >= LEARNT)
    print(
        f"\nOf {len(ranks)} cues that turn at least {LEARNT:.0%}, {ranks.count(1)} came first and "
        f"{sum(rank in (1, 2, 3) for rank in ranks)} among the first three."
    )
    header("Nothing planted", *about)
    clean = Run(None, 0, 0, seed)
    findings, _ = audited(clean, model_for(clean, data, models), classes, models / "nothing")
    for finding in findings[:3]:
        row(finding.label, *figures(finding))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--seed", type=int, default=4, help="Tuning used 0 to 3.")
    main(**vars(parser.parse_args()))
