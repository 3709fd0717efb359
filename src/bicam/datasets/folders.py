"""One folder per class, with or without `train` and `val` above them."""

from itertools import zip_longest
from pathlib import Path

from bicam.datasets.dataset import Dataset, Sample
from bicam.errors import BicamError
from bicam.images import find_images

_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test")}


def has_splits(root: Path) -> bool:
    """A class may be called "train", but a split holds folders and no photos."""
    splits = [root / name for names in _SPLITS.values() for name in names]
    return any(entry.is_dir() for split in splits if split.is_dir() for entry in split.iterdir())


def read(root: Path, split: str) -> Dataset:
    """The classes take turns, so that the first n samples cover them evenly."""
    if has_splits(root):
        found = [root / name for name in _SPLITS.get(split, (split,)) if (root / name).is_dir()]
        if not found:
            raise BicamError(f"{root / split} is missing: {root} has no such split")
        root = found[0]
    by_class: dict[str, list[Path]] = {}
    for path in find_images(root):
        if path.parent == root:
            raise BicamError(f"{path} is in no class folder: expected {root / 'CLASS' / path.name}")
        by_class.setdefault(path.relative_to(root).parts[0], []).append(path)
    turns = zip_longest(*by_class.values())
    samples = [Sample(path, (i,)) for turn in turns for i, path in enumerate(turn) if path]
    return Dataset("folders", root, tuple(by_class), samples)
