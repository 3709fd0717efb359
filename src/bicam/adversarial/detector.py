"""`bicam.Detector`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, final

import torch
from torch import Tensor

from bicam.adversarial.instability import instability
from bicam.errors import BicamError, check_positive
from bicam.files import PathLike, load_tensors, save_tensors
from bicam.images import (
    Batch,
    Entry,
    Extras,
    Images,
    Inputs,
    Progress,
    list_images,
    read_extras,
    rows_of,
)
from bicam.models import Model, Source, identity, load

VERSION = 1


def _measured(
    model: Model, entries: Sequence[Entry], **options: Any
) -> Iterator[tuple[str | None, Tensor]]:
    """Each image's path and features. The `options` are those of `Model.each_batch`."""

    def measure(batch: Batch) -> Iterator[tuple[str | None, Tensor]]:
        sources = (item.source for item in batch.items)
        return zip(sources, instability(model, batch.inputs), strict=True)

    return chain.from_iterable(model.each_batch(measure, entries, **options))


@final
@dataclass(frozen=True, eq=False)
class Detector:
    """A screen for adversarial images. It is no defence: an attack that knows it gets past.

    detector = bicam.Detector.fit(model, "clean_photos/")
    detector.flag(["a.png", "b.png"])
    """

    model: Model
    mean: Tensor
    std: Tensor
    threshold: float
    false_alarm_rate: float
    fitted_on: dict[str, Any]
    """The model's identity at that time."""

    @classmethod
    def fit(
        cls,
        model: Source,
        clean_images: Images,
        *,
        false_alarm_rate: float = 0.05,
        inputs: Extras | None = None,
        batch_size: int | None = None,
        progress: Progress | None = None,
        failures: list[str] | None = None,
    ) -> "Detector":
        """Calibrate on a few hundred clean images, like those that it will see.

        Given a list of `failures`, an unreadable image is noted there and left out.
        """
        check_positive("false_alarm_rate", false_alarm_rate)
        if false_alarm_rate >= 1:
            raise BicamError(f"false_alarm_rate must be below 1, not {false_alarm_rate}")

        def check_enough(count: int) -> None:
            if count < (least := max(20, math.ceil(2 / false_alarm_rate))):
                raise BicamError(
                    f"too few calibration images: a false-alarm rate of {false_alarm_rate:g} "
                    f"needs at least {least}, not {count}"
                )

        check_enough(len(sources := list_images(clean_images)))
        loaded = load(model)
        extras = rows_of(read_extras(inputs, len(sources)), [0])
        fitted_on = identity.identify(
            loaded, Inputs(loaded.example(sources[0].image)[None], extras)
        )
        loaded = loaded.as_classifier(fitted_on.readout, "the detector")
        measured = _measured(
            loaded,
            sources,
            inputs=inputs,
            batch_size=batch_size,
            progress=progress,
            failures=failures,
        )
        rows = [row for _, row in measured]
        check_enough(len(rows))
        clean = torch.stack(rows)
        if (clean.std(0) < 1e-3).all():
            raise BicamError("the calibration images are all alike: give varied ones")
        mean, std = clean.mean(0), clean.std(0).clamp(min=1e-3)
        detector = cls(loaded, mean, std, 0.0, false_alarm_rate, fitted_on.fields)
        # A new clean image exceeds the k-th lowest of n with a chance of 1 - k / (n + 1).
        rank = math.ceil((len(rows) + 1) * (1 - false_alarm_rate))
        return replace(detector, threshold=float(detector.combine(clean).kthvalue(rank).values))

    def combine(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.std).mean(-1)

    def scored(self, images: Images, **options: Any) -> Iterator[tuple[str | None, float]]:
        """Each image's path and score, as they come. The `options` are as for `fit`."""
        for source, features in _measured(self.model, list_images(images), **options):
            yield source, float(self.combine(features))

    def score(
        self, images: Images, *, inputs: Extras | None = None, batch_size: int | None = None
    ) -> Tensor:
        """One number per image; higher is more suspicious. Clean images average 0."""
        scored = self.scored(images, inputs=inputs, batch_size=batch_size)
        return torch.tensor([score for _, score in scored])

    def flag(
        self, images: Images, *, inputs: Extras | None = None, batch_size: int | None = None
    ) -> Tensor:
        return self.score(images, inputs=inputs, batch_size=batch_size) > self.threshold

    def save(self, path: PathLike) -> None:
        fields = {"threshold": self.threshold, "false_alarm_rate": self.false_alarm_rate}
        fields |= {"task": self.model.stated_task, **self.fitted_on}  # type: ignore[dict-item]
        save_tensors(path, "detector", VERSION, {"mean": self.mean, "std": self.std}, fields)

    @classmethod
    def load(cls, path: PathLike, model: Source) -> "Detector":
        """Open a detector for the model that it was fitted on."""
        tensors, fields = load_tensors(path, "detector", VERSION)
        loaded = replace(load(model), stated_task=fields["task"])
        if other := identity.mismatch(fields, loaded):
            raise BicamError(f"{path} was fitted with {other}")
        return cls(
            loaded,
            tensors["mean"],
            tensors["std"],
            fields["threshold"],
            fields["false_alarm_rate"],
            {name: fields[name] for name in identity.FIELDS if name in fields},
        )
