"""A dataset that reads files, such as an `ImageFolder`, as those files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, final

import torch

from bicam.errors import BicamError
from bicam.images import Entry, Images, Preprocess, class_names_of, list_images, prepare
from bicam.images.reading import Photo
from bicam.images.sources import files_of, innermost
from bicam.models import Model

_ROUNDING = 1e-4


def as_files(model: Model, source: Images) -> tuple[Model, Images]:
    """So that examples have paths, and boxes in their files' pixels.

    A file stands in for an item only if the model gets the same input from both. The dataset's
    transform becomes the model's preprocessing if that makes it so.
    """
    if not (files := files_of(source)):
        return model, source
    entries = list_images(source)
    transform = getattr(innermost(source), "transform", None)
    if transform and not _is_same(model, files[0], entries[0].image):
        with suppress(BicamError):  # A random transform cannot be converted.
            adapted = replace(model, preprocess=Preprocess.convert(transform))
            model = adapted if _is_same(adapted, files[0], entries[0].image) else model
    same = {
        number: Entry(file, entry.label)
        for number, (file, entry) in enumerate(zip(files, entries, strict=True))
        if _is_same(model, file, entry.image)
    }
    return model, _Replaced(entries, same, class_names_of(source))


def _is_same(model: Model, file: str, image: Photo) -> bool:
    try:
        ours, theirs = (prepare(p, model.require_preprocess, small=False) for p in (file, image))
    except BicamError:
        return False
    return ours.input.shape == theirs.input.shape and torch.allclose(
        ours.input, theirs.input.to(ours.input), atol=_ROUNDING
    )


@final
@dataclass(frozen=True)
class _Replaced(torch.utils.data.Dataset):
    entries: Sequence[Entry]
    replacements: dict[int, Entry]
    classes: list[str] | None

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, number: Any) -> Entry:
        return self.replacements.get(number) or self.entries[number]
