"""What every reader gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import final

import numpy as np

from bicam.errors import BicamError

VOID = -1
Regions = Callable[[int, int], dict[int, np.ndarray]]
"""From a photo's stored height and width to a boolean mask per class, and perhaps for `VOID`."""


@final
@dataclass(frozen=True)
class Sample:
    path: Path
    classes: tuple[int, ...]
    regions: Regions | None = None
    difficult: tuple[int, ...] = ()
    """Classes that are there only as VOC's difficult objects: neither present nor absent."""


@final
@dataclass(frozen=True)
class Dataset:
    kind: str
    root: Path
    names: tuple[str, ...]
    """Class names, or WordNet ids. A sample's `classes` index them."""
    samples: Sequence[Sample]
    multi_label: bool = False
    skipped: tuple[str, ...] = ()
    """The files in class folders that were left out, each as "PATH: reason"."""


def required(path: Path, layout: str, elsewhere: Path | None = None) -> Path:
    if path.exists():
        return path
    if elsewhere and elsewhere.exists():
        return elsewhere
    raise BicamError(f"{path} is missing: the {layout} layout needs it")
