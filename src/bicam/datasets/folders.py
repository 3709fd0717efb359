"""One folder per class, with or without `train` and `val` above them."""

import os
from itertools import zip_longest
from pathlib import Path

from bicam.datasets.dataset import Dataset, Sample
from bicam.errors import BicamError, failing_as
from bicam.images import find_images

_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test")}


def is_split_name(name: str) -> bool:
    return any(name.lower() in names for names in _SPLITS.values())


def _folders(root: Path) -> list[Path]:
    with failing_as(f"cannot list {root}", OSError):
        entries = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
    return [root / name for name in entries if not name.startswith(".")]


def has_splits(root: Path) -> bool:
    """A class may be called "train", if it holds no folders and lies among other classes."""
    folders = _folders(root)
    splits = [folder for folder in folders if is_split_name(folder.name)]
    among_classes = len(splits) == 1 < len(folders) and not _folders(splits[0])
    return bool(splits) and not among_classes


def read(root: Path, split: str) -> Dataset:
    """The classes take turns, so that the first n samples cover them evenly."""
    if has_splits(root):
        there = {folder.name.lower(): folder for folder in _folders(root)}
        found = [there[name] for name in _SPLITS.get(split, (split.lower(),)) if name in there]
        if not found:
            raise BicamError(f"{root / split} is missing: {root} has no such split")
        root = found[0]
    by_class: dict[str, list[Path]] = {}
    skipped: list[str] = []
    for path in find_images(root, skipped):
        if path.parent == root:
            raise BicamError(f"{path} is in no class folder: expected {root / 'CLASS' / path.name}")
        by_class.setdefault(path.relative_to(root).parts[0], []).append(path)
    turns = zip_longest(*by_class.values())
    samples = [Sample(path, (i,)) for turn in turns for i, path in enumerate(turn) if path]
    return Dataset("folders", root, tuple(by_class), samples, skipped=tuple(skipped))
