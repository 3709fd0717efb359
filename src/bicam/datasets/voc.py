"""PASCAL VOC 2007 and 2012."""

from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from bicam.datasets.dataset import VOID, Dataset, Sample, required
from bicam.errors import BicamError, failing_as
from bicam.files import read_text

NAMES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


def find(root: Path) -> Path | None:
    """The year's folder, given that folder, `VOCdevkit`, or the folder that holds it."""
    if (root / "JPEGImages").is_dir() or (root / "ImageSets").is_dir():
        return root
    years = sorted([*root.glob("VOC20[01][0-9]"), *root.glob("VOCdevkit/VOC20[01][0-9]")])
    if len(years) > 1:
        raise BicamError(f"{root} holds several years of VOC: give one, such as {years[-1]}")
    return years[0] if years else None


def _masks(path: Path, *_: int) -> dict[int, np.ndarray]:
    with failing_as(f"cannot read {path}", OSError), Image.open(path) as image:
        values = np.array(image)
    found = set(np.flatnonzero(np.bincount(values.ravel())).tolist()) - {0, 255}
    if values.ndim != 2 or max(found, default=0) > len(NAMES):
        raise BicamError(f"{path} is not a mask of class numbers: was it saved as colours?")
    return {value - 1: values == value for value in found} | {VOID: values == 255}


def _listed(photo: Path, path: Path) -> Sample:
    with failing_as(f"cannot read {path}", ElementTree.ParseError, OSError):
        objects = ElementTree.parse(path).findall("object")
    clear, difficult = set[int](), set[int]()
    for node in objects:
        if (name := node.findtext("name", "").strip()) not in NAMES:
            raise BicamError(f"{path} names {name!r}, which is no VOC class")
        group = difficult if node.findtext("difficult", "").strip() == "1" else clear
        group.add(NAMES.index(name))
    return Sample(photo, tuple(sorted(clear)), difficult=tuple(sorted(difficult - clear)))


def read(root: Path, split: str, masks: bool) -> Dataset:
    listing = root / "ImageSets" / ("Segmentation" if masks else "Main") / f"{split}.txt"
    samples = []
    for name in read_text(required(listing, "VOC")).split():
        photo = required(root / "JPEGImages" / f"{name}.jpg", "VOC")
        if masks:
            regions = partial(_masks, required(root / "SegmentationClass" / f"{name}.png", "VOC"))
            samples.append(Sample(photo, tuple(sorted(regions().keys() - {VOID})), regions))
        else:
            samples.append(_listed(photo, required(root / "Annotations" / f"{name}.xml", "VOC")))
    return Dataset("voc", root, NAMES, samples, multi_label=True)
