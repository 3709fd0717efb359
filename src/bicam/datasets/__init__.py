"""ImageNet, PASCAL VOC, COCO and class folders, in their official layouts."""

from pathlib import Path

from bicam.datasets import coco, folders, imagenet, voc
from bicam.datasets.cases import Case, cases_of
from bicam.datasets.dataset import Dataset, Sample
from bicam.datasets.tables import ClassMap, match_classes, read_class_map, read_image_list
from bicam.errors import BicamError
from bicam.files import PathLike

__all__ = [
    "Case",
    "ClassMap",
    "Dataset",
    "Sample",
    "cases_of",
    "match_classes",
    "open_dataset",
    "read_class_map",
    "read_image_list",
]


def open_dataset(root: PathLike, split: str = "val", masks: bool = False) -> Dataset:
    """Read one split. With `masks`, VOC gives its segmentation split and not its main one."""
    root = Path(root).absolute()
    if not root.is_dir():
        raise BicamError(f"there is no dataset folder {root}")
    if imagenet.is_here(root):
        dataset = imagenet.read(root, split)
    elif year := voc.find(root):
        dataset = voc.read(year, split, masks)
    elif coco.is_here(root):
        dataset = coco.read(root, split)
    else:
        dataset = folders.read(root, split)
    if not dataset.samples:
        raise BicamError(f"the {split} split of {root} has no images")
    return dataset
