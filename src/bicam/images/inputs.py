"""What users pass as `images`, turned into batches of model input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from os import cpu_count
from pathlib import Path
from typing import Any, TypeVar, final

import numpy as np
import torch
from torch import Tensor

from bicam.errors import BicamError, noting
from bicam.files import is_path
from bicam.images.geometry import Geometry
from bicam.images.preprocess import ALWAYS_PLAUSIBLE, Preprocess, magnitude
from bicam.images.reading import SMALL_SIDE, Photo, find_images, small_copy

Images = Photo | Iterable[Photo]
T = TypeVar("T")
U = TypeVar("U")


@final
@dataclass(frozen=True)
class Prepared:
    """One image, ready for the model. Only a photo has a small copy at this point."""

    input: Tensor
    geometry: Geometry
    small: np.ndarray | None
    source: str | None


@final
@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    items: Sequence[Prepared]

    def small_copies(self, preprocess: Preprocess | None) -> list[np.ndarray]:
        """Each image for display. A tensor's normalisation is undone."""
        copies = [item.small for item in self.items]
        if all(copy is not None for copy in copies):
            return [copy for copy in copies if copy is not None]
        step = -(-max(self.inputs.shape[2:]) // SMALL_SIDE)
        pixels = self.inputs[..., ::step, ::step].float()
        if preprocess and len(preprocess.mean) == pixels.shape[1]:
            pixels = preprocess.restore(pixels)
        else:
            low, high = (f(pixels, (2, 3), keepdim=True) for f in (torch.amin, torch.amax))
            pixels = (pixels - low) / (high - low).clamp(min=1e-12)
        if pixels.shape[1] != 3:
            pixels = pixels.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        shown = (pixels * 255).round_().clamp_(0, 255).byte().cpu().permute(0, 2, 3, 1).numpy()
        return [shown[i] if copy is None else copy for i, copy in enumerate(copies)]


def is_model_input(image: Any) -> bool:
    return isinstance(image, Tensor) and image.is_floating_point()


def list_images(images: Images) -> list[Photo]:
    """One entry per image. A folder stands for the images below it; nothing is decoded."""

    def split(entry: Any) -> Iterable[Photo]:
        if isinstance(entry, Tensor | np.ndarray):
            entry = entry.detach() if isinstance(entry, Tensor) else entry
            return entry if entry.ndim == 4 else [entry]
        if is_path(entry) and Path(entry).is_dir():
            if found := find_images(entry):
                return found
            raise BicamError(f"there are no images in {entry}")
        return [entry]

    if isinstance(images, Mapping):  # An image processor's output.
        if "pixel_values" not in images:
            raise BicamError("a mapping of images needs the key pixel_values")
        images = images["pixel_values"]
    many = isinstance(images, Iterable) and not isinstance(images, str | Tensor | np.ndarray)
    entries: Any = images if many else [images]
    if found := [image for entry in entries for image in split(entry)]:
        return found
    raise BicamError("images is empty")


def prepare(image: Photo, preprocess: Callable[[], Preprocess], small: bool = True) -> Prepared:
    """`preprocess` may raise: tensors work where it is unknown."""
    if isinstance(image, Tensor) and is_model_input(image):
        if image.ndim != 3:
            raise BicamError(f"model input is [B, C, H, W] or [C, H, W], not {list(image.shape)}")
        if magnitude(image) > ALWAYS_PLAUSIBLE:  # Finding the preprocessing may mean a download.
            known = None
            with suppress(BicamError):
                known = preprocess()
            if known:
                known.check_input(image)
        return Prepared(image, Geometry.whole(*image.shape[1:]), None, None)
    inputs, geometry, photo = preprocess().apply(image)
    source = str(image) if is_path(image) else None
    return Prepared(inputs, geometry, small_copy(photo) if small else None, source)


def stack(items: Sequence[Prepared]) -> Batch:
    device = items[0].input.device
    return Batch(torch.stack([item.input.to(device) for item in items]), items)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def in_halves(work: Callable[[Any], U], items: Sequence[T], *errors: type[Exception]) -> list[U]:
    """`work` on all the items or, where memory runs out or one of `errors` arises, on parts."""
    if len(items) > 1:
        with suppress(torch.OutOfMemoryError, *errors):
            return [work(items)]
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        return [result for half in halves for result in in_halves(work, half, *errors)]
    return [work(items)]


def read_ahead(function: Callable[[T], U], items: Iterable[T], depth: int) -> Iterator[U]:
    """`map` on threads, never more than `depth` items ahead of the consumer."""
    pool = ThreadPoolExecutor(min(8, cpu_count() or 1))
    waiting: deque[Future[U]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def batches(
    images: Sequence[Photo],
    preprocess: Callable[[], Preprocess],
    size: Callable[[Tensor], int],
    small: bool = True,
    failures: list[str] | None = None,
) -> Iterator[Batch]:
    """Batches in order, each of one shape and as large as `size` says for that shape.

    Given a list of `failures`, an unreadable image is noted there and left out.
    """

    def one(image: Photo) -> Prepared | None:
        with noting(failures):
            return prepare(image, preprocess, small)
        return None

    def everything() -> Iterator[Prepared | None]:
        yield (first := one(images[0]))
        rest = images[1:]
        ready = all(map(is_model_input, rest))
        yield from (
            map(one, rest) if ready else read_ahead(one, rest, size(first.input) if first else 8)
        )

    for _, group in groupby(filter(None, everything()), key=lambda item: item.input.shape):
        for first in group:
            yield stack([first, *islice(group, size(first.input) - 1)])  # noqa: B031
