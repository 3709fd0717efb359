"""What a model is called with: pixels, and whatever else its `forward` takes for each image."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from bicam.errors import BicamError, failing_as

Extras = Mapping[str, Any]
"""Keyword arguments of `forward`. A tensor has one row per image; anything else is for all."""
Index = slice | Sequence[int] | Tensor


@final
@dataclass(frozen=True)
class Inputs:
    """`pixels` is `[images, channels, H, W]`. Indexing picks or repeats images with their rows."""

    pixels: Tensor
    extras: Extras = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, images: Index) -> Inputs:
        return Inputs(self.pixels[images], rows_of(self.extras, images))

    def showing(self, pixels: Tensor) -> Inputs:
        """Changed copies of the same images."""
        return Inputs(pixels, self.extras)

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> Inputs:
        """Only floats take the `dtype`, so token ids and masks stay what they are."""

        def moved(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            value = value.to(device, dtype if value.is_floating_point() else None)
            return value.clone() if value.is_inference() else value  # Or it cannot enter a graph.

        return Inputs(moved(self.pixels), {name: moved(v) for name, v in self.extras.items()})

    @property
    def kind(self) -> Hashable:
        """What two batches share if a model runs alike on both."""
        extras = [(k, v.shape[1:] if _has_rows(v) else repr(v)) for k, v in self.extras.items()]
        return self.pixels.shape[1:], *extras


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def rows_of(extras: Extras, images: Index) -> Extras:
    return {name: value[images] if _has_rows(value) else value for name, value in extras.items()}


def read_extras(given: Extras | None, images: int) -> Extras:
    """A user's `inputs=`, with each table as a tensor of one row per image."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise BicamError('inputs names the arguments of forward, as in inputs={"table": rows}')
    return {name: _read_extra(name, value, images) for name, value in given.items()}


def _read_extra(name: str, value: Any, images: int) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    with failing_as(f"inputs[{name!r}] is not a table of numbers", TypeError, ValueError):
        rows = value.detach() if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
    if rows.isnan().any():  # An additive mask holds infinity by design.
        raise BicamError(f"inputs[{name!r}] holds NaN")
    if rows.ndim and len(rows) not in (1, images):
        raise BicamError(
            f"inputs[{name!r}] has {len(rows)} rows for {images} images: give one row per image"
        )
    return rows.expand(images, *rows.shape[1:]) if rows.ndim else rows
