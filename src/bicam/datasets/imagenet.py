"""ImageNet with boxes, as in Kaggle's localization challenge."""

from functools import partial
from pathlib import Path

import numpy as np

from bicam.datasets.dataset import Dataset, Sample, required
from bicam.errors import BicamError
from bicam.files.tables import read_lines, read_table


def is_here(root: Path) -> bool:
    return (root / "ILSVRC").is_dir() or any(root.glob("LOC_*"))


def _paint(boxes: list[tuple[int, ...]], height: int, width: int) -> dict[int, np.ndarray]:
    masks: dict[int, np.ndarray] = {}
    for index, left, top, right, bottom in boxes:
        mask = masks.setdefault(index, np.zeros((height, width), bool))
        mask[top : bottom + 1, left : right + 1] = True
    return masks


def read(root: Path, split: str) -> Dataset:
    synsets = required(root / "LOC_synset_mapping.txt", "ImageNet")
    solution = required(root / f"LOC_{split}_solution.csv", "ImageNet")
    photos = required(root / "ILSVRC" / "Data" / "CLS-LOC" / split, "ImageNet", root / split)
    names = tuple(line.split()[0] for line in read_lines(synsets) if line.strip())
    index = {name: position for position, name in enumerate(names)}
    # Most training recipes move the validation photos into class folders.
    moved = {} if split == "train" else {path.stem: path for path in photos.glob("*/*.JPEG")}
    samples = []
    for line, (name, prediction) in read_table(solution, "imageid", "predictionstring"):
        words = prediction.split()
        fives = [words[start : start + 5] for start in range(0, len(words), 5)]
        if not fives or not all(
            len(f) == 5 and f[0] in index and all(map(str.isdecimal, f[1:])) for f in fives
        ):
            raise BicamError(f"line {line} of {solution} is not a known WordNet id and a box")
        boxes = [(index[five[0]], *map(int, five[1:])) for five in fives]
        folder = photos / name.split("_")[0] if split == "train" else photos
        photo = moved.get(name) or folder / f"{name}.JPEG"
        samples.append(Sample(photo, (boxes[0][0],), partial(_paint, boxes)))
    return Dataset("imagenet", root, names, sorted(samples, key=lambda sample: sample.path.name))
