"""What users pass as `images`, as a sequence with one entry per image. Nothing is decoded."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from bicam.errors import BicamError
from bicam.files import is_path
from bicam.images.reading import SUFFIXES, Photo, find_images

Images = Photo | Iterable[Any] | data.Dataset

_IMAGE_COLUMNS = ("pixel_values", "image", "img")
_LABEL_COLUMNS = ("label", "labels", "target")
_one_at_a_time = threading.RLock()
"""A user's dataset need not be safe to read from several threads. One may read another."""


class Entry(NamedTuple):
    image: Photo
    label: Any = None
    """What a dataset gave beside the image. Only a scan reads it."""


def list_images(images: Images, skipped: list[str] | None = None) -> Sequence[Entry]:
    """A folder stands for the images below it, and a dataset is read only as entries are asked for.

    What a folder holds besides images is named in `skipped`.
    """
    if isinstance(images, data.DataLoader) and _has_indices(images.dataset):
        entries: Sequence[Entry] = _Loader(images)
    elif _is_indexed(images):
        entries = _Rows(images)
    elif isinstance(images, Iterable) and not isinstance(images, _SINGLE) and not _is_pair(images):
        entries = [entry for item in images for entry in _split(item, skipped)]
    else:
        entries = _split(images, skipped)
    if not entries:
        raise BicamError("images is empty")
    return entries


def innermost(images: Any) -> Any:
    """The dataset that a loader or a subset draws from."""
    while hasattr(images, "dataset"):
        images = images.dataset
    return images


def files_of(images: Any) -> list[str] | None:
    """The file behind each entry of a dataset that lists them, as `ImageFolder` does."""
    if isinstance(images, data.DataLoader | data.Subset):
        if not (files := files_of(images.dataset)):
            return None
        order = images.indices if isinstance(images, data.Subset) else _Loader(images).order
        return [files[index] for index in order]
    samples = getattr(images, "samples", None)
    if not (_is_indexed(images) and isinstance(samples, list) and len(samples) == len(images)):
        return None
    if all(isinstance(sample, tuple) and is_path(sample[0]) for sample in samples):
        return [str(sample[0]) for sample in samples]
    return None


def class_names_of(images: Images) -> list[str] | None:
    """The names that a dataset's integer labels stand for, if it says."""
    images = innermost(images)
    features = getattr(images, "features", None)
    if isinstance(features, Mapping):
        return getattr(_first_of(features, _LABEL_COLUMNS), "names", None)
    is_renumbered = getattr(images, "target_transform", None) is not None
    return None if is_renumbered else getattr(images, "classes", None)


_SINGLE = str | Tensor | np.ndarray | Mapping


def _has_indices(dataset: Any) -> bool:
    is_stream = isinstance(dataset, data.IterableDataset)
    return not is_stream and hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def _is_indexed(images: Any) -> bool:
    """A dataset that is read by index: torch's, Hugging Face's, or a plain class like them."""
    is_dataset = isinstance(images, data.Dataset) or hasattr(images, "num_rows")
    return _has_indices(images) and (is_dataset or not isinstance(images, Iterable))


def _is_pair(item: Any) -> bool:
    """An image or a batch, then its label or labels, which are neither paths nor pictures."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    label = item[1]
    return isinstance(label, int | float) or getattr(label, "ndim", 2) < 2


def _first_of(row: Mapping[str, Any], columns: Sequence[str]) -> Any:
    return next((row[column] for column in columns if column in row), None)


def _image_column(row: Mapping[str, Any]) -> Any:
    if (image := _first_of(row, _IMAGE_COLUMNS)) is not None:
        is_numbers = isinstance(image, list) and isinstance(image[0], list)
        return torch.tensor(image) if is_numbers else image
    pictures = [value for value in row.values() if isinstance(value, Image.Image)]
    if len(pictures) != 1:
        raise BicamError(
            f"cannot tell which of {', '.join(map(str, row))} holds the images: name it image or "
            "pixel_values, or choose one split of a dataset"
        )
    return pictures[0]


def _split(item: Any, skipped: list[str] | None = None) -> list[Entry]:
    """The entries of one image, batch, folder, (images, labels) pair or dataset row."""
    image, label = item, None
    if isinstance(item, Mapping):
        image, label = _image_column(item), _first_of(item, _LABEL_COLUMNS)
    elif isinstance(item, tuple | list) and item:
        image, label = item[0], item[1] if len(item) > 1 else None
    if _is_image(label, beside=image):
        raise BicamError("give images as one flat list, or as (image, label) pairs")
    if isinstance(image, Tensor):
        image = image.detach()
    if getattr(image, "ndim", 0) > 4:
        raise BicamError(
            f"a tensor of shape {list(image.shape)} holds videos or volumes, and bicam explains "
            "2D images: model input is [B, C, H, W] or [C, H, W]"
        )
    if isinstance(image, tuple | list) or getattr(image, "ndim", 0) == 4:
        return list(map(Entry, image, _batch_labels(label, len(image)), strict=True))
    label = _plain(label)
    if is_path(image) and Path(image).is_dir():
        if found := find_images(image, skipped):
            return [Entry(path, label) for path in found]
        raise BicamError(f"there are no images in {image}")
    return [Entry(image, label)]


def _is_image(label: Any, beside: Any) -> bool:
    """Whether what stands in a label's place is one more image, which would be lost."""
    if isinstance(label, list | tuple):
        return any(_is_image(part, beside) for part in label)
    if isinstance(label, str):
        # A class may well share its name with a folder, but hardly with a path to one.
        is_folder = os.path.dirname(label) != "" and is_path(beside) and os.path.isdir(label)
        return is_folder or (Path(label).suffix.lower() in SUFFIXES and os.path.isfile(label))
    return isinstance(label, Image.Image | os.PathLike)


def _plain(label: Any) -> Any:
    """Numbers in place of tensors and arrays. A mask is left as it is."""
    if isinstance(label, list | tuple):
        return [*map(_plain, label)]
    is_numbers = isinstance(label, Tensor | np.ndarray | np.generic) and label.ndim < 3
    return label.tolist() if is_numbers else label


def _batch_labels(labels: Any, count: int) -> Sequence[Any]:
    parts = labels if isinstance(labels, list | tuple) else []
    if parts and all(isinstance(part, Tensor) and part.shape == (count,) for part in parts):
        labels = [*zip(*parts, strict=True)]  # torch collates lists into a tensor per position.
    labels = _plain(labels)
    return labels if isinstance(labels, list) and len(labels) == count else [None] * count


def _only(entries: list[Entry]) -> Entry:
    if len(entries) != 1:
        raise BicamError(f"each item of a dataset must hold one image, not {len(entries)}")
    return entries[0]


@final
class _Rows(Sequence[Entry]):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, number: Any) -> Any:
        with _one_at_a_time:
            return _only(_split(self._dataset[number]))

    def __iter__(self) -> Iterator[Entry]:
        return map(self.__getitem__, range(len(self)))


@final
class _Loader(Sequence[Entry]):
    """Every image that a `DataLoader` draws, through its collate function and on its workers.

    A shuffled loader gives them in its dataset's order, so that two calls agree with each other
    and with anything else that has one entry per image.
    """

    def __init__(self, loader: data.DataLoader) -> None:
        self._loader = loader
        if loader.batch_size is None and loader.batch_sampler is not None:
            self.order = [index for batch in loader.batch_sampler for index in batch]
        else:
            self.order = list(loader.sampler)
        shuffling = data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler
        if isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), shuffling):
            self.order.sort()

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, number: Any) -> Any:
        loader = self._loader
        with _one_at_a_time:
            item = loader.dataset[self.order[number]]
            return _only(
                _split(loader.collate_fn(item if loader.batch_sampler is None else [item]))
            )

    def __iter__(self) -> Iterator[Entry]:
        loader = self._loader
        in_order = data.DataLoader(
            loader.dataset,
            batch_size=None if loader.batch_sampler is None else loader.batch_size or 1,
            sampler=self.order,
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        if loader.batch_sampler is None:
            return (_only(_split(item)) for item in in_order)
        return (entry for batch in in_order for entry in _split(batch))
