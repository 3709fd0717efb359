"""COCO's instance annotations."""

import json
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bicam.datasets.dataset import Dataset, Sample, required
from bicam.errors import failing_as, import_extra
from bicam.files import read_text


def _photo_folders(root: Path, split: str) -> list[Path]:
    return [*root.glob(f"{split}201[47]"), *root.glob(f"images/{split}201[47]")]


def is_here(root: Path) -> bool:
    return (root / "annotations").is_dir() or any(_photo_folders(root, "val"))


def _masks(objects: list[tuple[int, Any]], height: int, width: int) -> dict[int, np.ndarray]:
    codec = import_extra("pycocotools.mask", "coco")
    pieces: dict[int, list[Any]] = defaultdict(list)
    for index, shape in objects:
        if isinstance(shape, list):
            polygons = [polygon for polygon in shape if len(polygon) >= 6]
            pieces[index] += codec.frPyObjects(polygons, height, width) if polygons else []
        else:
            packed = not isinstance(shape["counts"], list)
            pieces[index].append(shape if packed else codec.frPyObjects(shape, height, width))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return {
            i: codec.decode(codec.merge(runs)).astype(bool) for i, runs in pieces.items() if runs
        }


def read(root: Path, split: str) -> Dataset:
    if not split[-1:].isdigit():
        years = {folder.name[-4:] for folder in _photo_folders(root, split)}
        split += "2014" if years == {"2014"} else "2017"
    path = required(root / "annotations" / f"instances_{split}.json", "COCO")
    photos = required(root / split, "COCO", elsewhere=root / "images" / split)
    with failing_as(f"{path} is not a COCO instances file", ValueError, KeyError, TypeError):
        content = json.loads(read_text(path))
        categories = sorted(content["categories"], key=lambda category: category["id"])
        index = {category["id"]: position for position, category in enumerate(categories)}
        objects = defaultdict(list)  # pycocotools' index prints, and labels need no extra.
        for note in content["annotations"]:
            objects[note["image_id"]].append((index[note["category_id"]], note["segmentation"]))
        samples = [
            Sample(
                photos / image["file_name"],
                tuple(sorted({position for position, _ in objects[image["id"]]})),
                partial(_masks, objects[image["id"]]),
            )
            for image in sorted(content["images"], key=lambda image: image["file_name"])
        ]
        names = tuple(category["name"] for category in categories)
    return Dataset("coco", root, names, samples, multi_label=True)
