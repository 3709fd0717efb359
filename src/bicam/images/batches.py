"""Images, decoded and preprocessed a batch at a time while the model works."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeGuard, final

import numpy as np
import torch
from torch import Tensor

from bicam.batching import in_batches, read_ahead
from bicam.errors import BicamError, MixedBatchError, noting
from bicam.files import is_path
from bicam.images.geometry import Geometry
from bicam.images.inputs import Extras, Inputs, rows_of
from bicam.images.preprocess import ALWAYS_PLAUSIBLE, Preprocess, magnitude
from bicam.images.reading import SMALL_SIDE, Photo, small_copy
from bicam.images.sources import Entry

Progress = Callable[[int, int], None]


class Prepared(NamedTuple):
    """One image, ready for the model. Only a photo has a small copy at this point."""

    input: Tensor
    geometry: Geometry
    small: np.ndarray | None
    source: str | None


@final
@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    items: Sequence[Prepared]
    numbers: Sequence[int]
    """Each image's position among all that were given."""

    @classmethod
    def of(cls, items: Sequence[Prepared], numbers: Sequence[int], extras: Extras) -> Batch:
        """`extras` has rows for all images, of which `numbers` picks these."""
        device = items[0].input.device
        pixels = torch.stack([item.input.to(device) for item in items])
        return cls(Inputs(pixels, rows_of(extras, list(numbers))), items, numbers)

    def small_copies(self, preprocess: Preprocess | None) -> list[np.ndarray]:
        """Each image for display. A tensor's normalisation is undone."""
        copies = [item.small for item in self.items]
        if all(copy is not None for copy in copies):
            return [copy for copy in copies if copy is not None]
        shown = for_display(self.inputs.pixels, preprocess)
        return [shown[i] if copy is None else copy for i, copy in enumerate(copies)]


def for_display(pixels: Tensor, preprocess: Preprocess | None) -> np.ndarray:
    """Model input as small RGB bytes, `[images, height, width, 3]`."""
    step = math.ceil(max(pixels.shape[2:]) / SMALL_SIDE)
    pixels = pixels[..., ::step, ::step].float()
    if preprocess and len(preprocess.mean) == pixels.shape[1]:
        pixels = preprocess.restore(pixels)
    else:
        low, high = (f(pixels, (2, 3), keepdim=True) for f in (torch.amin, torch.amax))
        pixels = (pixels - low) / (high - low).clamp(min=1e-12)
    if pixels.shape[1] != 3:
        pixels = pixels.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    return (pixels * 255).round_().clamp_(0, 255).byte().cpu().permute(0, 2, 3, 1).numpy()


def is_model_input(image: Any) -> TypeGuard[Tensor]:
    return isinstance(image, Tensor) and image.is_floating_point()


def prepare(image: Photo, preprocess: Callable[[], Preprocess], small: bool = True) -> Prepared:
    """`preprocess` is asked for only when needed, since tensors work where it is unknown."""
    prepared = _unchecked(image, preprocess, small)
    if is_model_input(image):
        _check_range(prepared.input, preprocess)
    return prepared


def _unchecked(image: Photo, preprocess: Callable[[], Preprocess], small: bool) -> Prepared:
    if is_model_input(image):
        if image.ndim != 3:
            raise BicamError(f"model input is [B, C, H, W] or [C, H, W], not {list(image.shape)}")
        return Prepared(image, Geometry.whole(*image.shape[1:]), None, None)
    inputs, geometry, photo = preprocess().apply(image)
    source = str(image) if is_path(image) else None
    return Prepared(inputs, geometry, small_copy(photo) if small else None, source)


def _check_range(pixels: Tensor, preprocess: Callable[[], Preprocess]) -> None:
    """Refuse a user's tensors that were not normalised."""
    if magnitude(pixels) > ALWAYS_PLAUSIBLE:  # Finding the preprocessing may mean a download.
        known = None
        with suppress(BicamError):
            known = preprocess()
        if known:
            known.check_input(pixels)


def each_batch[T](
    work: Callable[[Batch], T],
    entries: Sequence[Entry],
    preprocess: Callable[[], Preprocess],
    size: Callable[[Tensor], int],
    *,
    extras: Extras | None = None,
    small: bool = False,
    failures: list[str] | None = None,
    progress: Progress | None = None,
) -> Iterator[T]:
    """The result of `work` on each batch: images of one shape, as many as `size` says for it.

    `small` also keeps a copy of each photo for display. Given a list of `failures`, an unreadable
    image is noted there and left out.
    """

    given_as_input: set[int] = set()

    def read(numbered: tuple[int, Entry]) -> tuple[int, Prepared] | None:
        number, entry = numbered
        if is_model_input(entry.image):
            given_as_input.add(number)
        with noting(failures):
            return number, _unchecked(entry.image, preprocess, small)
        return None

    def run(ready: list[tuple[int, Prepared]]) -> T:
        numbers, items = zip(*ready, strict=True)
        batch = Batch.of(items, numbers, extras or {})
        if given_as_input.intersection(numbers):  # Once a batch, since it waits for a GPU.
            _check_range(batch.inputs.pixels, preprocess)
        result = work(batch)
        if progress:
            progress(numbers[-1] + 1, len(entries))
        return result

    numbered = enumerate(entries)
    first = read(next(numbered))
    if len(entries) == 1 or (first and is_model_input(entries[0].image)):
        rest: Iterator[Any] = map(read, numbered)  # There is nothing for a thread to decode.
    else:
        rest = read_ahead(read, numbered, size(first[1].input) if first else 8)
    readable = filter(None, chain([first], rest))
    return in_batches(
        run,
        readable,
        lambda r: size(r[1].input),
        lambda r: r[1].input.shape,
        split_on=(MixedBatchError,),
    )
