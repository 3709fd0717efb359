"""What a scan goes through: a folder, a list in a file, or images in memory."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, final

import numpy as np
import torch
from PIL import ExifTags, Image

from bicam.datasets import read_image_list
from bicam.errors import BicamError
from bicam.files import is_path
from bicam.images import Entry, Images, class_names_of, find_images, list_images
from bicam.images.fingerprint import tensor_bytes
from bicam.images.reading import SUFFIXES
from bicam.images.unread import unread_file
from bicam.runs import storable


@final
@dataclass(frozen=True)
class Collection:
    entries: Sequence[Entry]
    place: Path | None = None
    """The folder or the list's file."""
    class_names: list[str] | None = None
    """What a dataset's integer labels stand for."""
    skipped: list[str] = field(default_factory=list)

    @classmethod
    def open(cls, source: Images) -> Collection:
        skipped: list[str] = []
        if not is_path(source):
            return cls(list_images(source, skipped), None, class_names_of(source), skipped)
        place = Path(source).resolve()
        if place.is_dir():
            entries = [Entry(path) for path in find_images(place, skipped)]
        elif place.is_file() and place.suffix.lower() not in SUFFIXES:
            entries = [Entry(*row) for row in read_image_list(place).items()]
        else:
            raise BicamError(f"{place} is neither a folder nor a CSV file")
        if not entries:
            raise BicamError(f"there are no images in {place}")
        return cls(entries, place, None, skipped)

    def describe(self) -> list[Described]:
        """Each entry without its pixels. A dataset is read once for this."""
        return [Described.of(number, entry) for number, entry in enumerate(self.entries)]


@final
@dataclass(frozen=True, slots=True)
class Described:
    key: str
    """A file's absolute path, or `#` and the number of an image in memory."""
    file: str | None
    pixels: str | None
    """The digest of an image in memory."""
    label: Any

    @classmethod
    def of(cls, number: int, entry: Entry) -> Described:
        if is_path(entry.image):
            file = os.path.abspath(entry.image)
            return cls(storable(file), file, None, entry.label)
        return cls(f"#{number:09d}", None, values_digest(entry.image), entry.label)


def number_in(key: str) -> int | None:
    return int(key[1:]) if key.startswith("#") else None


def values_digest(values: Any) -> str:
    """Of an image in memory, or of a row of other inputs."""
    about: Any = None
    if file := unread_file(values):
        content = file
    elif isinstance(values, Image.Image):
        turn = values.getexif().get(ExifTags.Base.Orientation)
        about = values.mode, values.size, values.getpalette(), values.info.get("transparency"), turn
        content = values.tobytes()
    elif isinstance(values, torch.Tensor):
        about, content = (values.dtype, values.shape), bytes(tensor_bytes(values))
    elif isinstance(values, np.ndarray):
        about, content = (values.dtype, values.shape), values.tobytes()
    else:
        content = repr(values).encode()
    return hashlib.sha256(repr(about).encode() + content).hexdigest()
