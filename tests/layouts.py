"""Tiny datasets in the official layouts. The photos are 60 x 40."""

import numpy as np
from conftest import save_photo
from PIL import Image


def make_imagenet(root, classes=(0, 1, 2, 3, 4, 0)):
    lines = ["ImageId,PredictionString"]
    for number, index in enumerate(classes):
        save_photo(root / "ILSVRC/Data/CLS-LOC/val" / f"val_{number}.JPEG", number)
        lines.insert(1, f"val_{number},n{index:08} 0 0 29 19 n{index:08} 50 30 59 39 ")
    (root / "LOC_val_solution.csv").write_text("\n".join(lines))
    (root / "LOC_synset_mapping.txt").write_text("".join(f"n{i:08} thing\n" for i in range(7)))
    return root


def make_voc(root):
    """Photos of a cat and a dog. The odd ones have no dog."""
    year = root / "VOCdevkit" / "VOC2012"
    for folder in ("Annotations", "SegmentationClass", "ImageSets/Main", "ImageSets/Segmentation"):
        (year / folder).mkdir(parents=True)
    for number in range(6):
        save_photo(year / "JPEGImages" / f"{number}.jpg", number)
        mask = np.zeros((40, 60), np.uint8)
        mask[:, :20], mask[:, 20], mask[:, 50:] = 8, 255, 12 * (number % 2 == 0)
        Image.fromarray(mask).save(year / "SegmentationClass" / f"{number}.png")
        objects = (
            f"<object><name>{n}</name><part><name>head</name></part></object>"
            for n in ("cat", "dog")[: 2 - number % 2]
        )
        (year / "Annotations" / f"{number}.xml").write_text(
            f"<annotation>{''.join(objects)}</annotation>"
        )
    for listing in ("Main/train", "Main/val", "Segmentation/val"):
        (year / "ImageSets" / f"{listing}.txt").write_text("0\n1\n2\n3\n4\n5\n")
    return root
