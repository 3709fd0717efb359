"""What is evaluated: a photo with one target class, and perhaps a rival."""

from dataclasses import dataclass
from typing import final

import numpy as np
from PIL import Image
from torch import Tensor

from bicam.datasets.dataset import VOID, Dataset, Sample
from bicam.errors import BicamError
from bicam.images import Preprocess
from bicam.images.reading import read_header, upright


@final
@dataclass(frozen=True)
class Case:
    """One sample, or two that are put side by side."""

    samples: tuple[Sample, ...]
    target: int
    rival: int | None = None

    def input(self, steps: Preprocess) -> Tensor:
        if len(self.samples) == 1:
            return steps.apply(self.samples[0].path).input
        photos = [steps.read(sample.path) for sample in self.samples]
        return steps.input(_in_a_row(photos, Image.Resampling.BILINEAR))

    def regions(self) -> Image.Image | None:
        """The target's, the rival's and the void, as the channels of one upright image."""
        if self.samples[0].regions is None:
            return None
        regions = [self._regions(sample) for sample in self.samples]
        return _in_a_row(regions, Image.Resampling.NEAREST)

    def _regions(self, sample: Sample) -> Image.Image:
        assert sample.regions is not None
        shape, orientation = read_header(sample.path)
        masks = sample.regions(*shape)
        if any(mask.shape != shape for mask in masks.values()):
            raise BicamError(f"the mask of {sample.path} is not the size of the photo")
        none = np.zeros(shape, bool)
        layers = [
            none if key is None else masks.get(key, none) for key in (self.target, self.rival, VOID)
        ]
        image = Image.fromarray(np.stack(layers, axis=2).astype(np.uint8))
        return upright(image, orientation)  # Annotations ignore the EXIF rotation.


def _in_a_row(
    images: list[Image.Image], resample: Image.Resampling, side: int = 448
) -> Image.Image:
    if len(images) == 1:
        return images[0]
    return Image.fromarray(
        np.hstack([np.asarray(image.resize((side, side), resample)) for image in images])
    )


def cases_of(
    dataset: Dataset, photos: slice, side_by_side: bool = False, every_photo: bool = False
) -> list[Case]:
    """A multi-label dataset gives both pairs of each photo that holds exactly two classes."""
    samples = dataset.samples[photos]
    if dataset.multi_label:
        if side_by_side:
            raise BicamError("side_by_side needs a dataset with one class per photo")
        if every_photo:
            return [Case((sample,), sample.classes[0]) for sample in samples if sample.classes]
        two = [sample for sample in samples if len(sample.classes) == 2]
        return [Case((s,), a, b) for s in two for a, b in (s.classes, s.classes[::-1])]
    if not side_by_side:
        return [Case((sample,), sample.classes[0]) for sample in samples]
    twos = [
        (a, b) for a, b in zip(samples[::2], samples[1::2], strict=False) if a.classes != b.classes
    ]
    return [Case(two, a.classes[0], b.classes[0]) for two in twos for a, b in (two, two[::-1])]
