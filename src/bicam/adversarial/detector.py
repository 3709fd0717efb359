"""`bicam.Detector`."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, final

import torch
from torch import Tensor

from bicam.adversarial import version1
from bicam.adversarial.calibration import Scale, fewest_images, threshold_of
from bicam.adversarial.harmless import CLEAN, HARMLESS, changed_inputs
from bicam.adversarial.instability import instability
from bicam.adversarial.views import draw_views
from bicam.errors import BicamError, check_count, check_positive
from bicam.files import PathLike, load_tensors, save_tensors
from bicam.images import Batch, Extras, Images, Inputs, Progress, list_images, read_extras, rows_of
from bicam.models import Model, Source, identity, load
from bicam.runs import digest

VERSION = 2


@final
@dataclass(frozen=True, eq=False)
class Detector:
    """A screen for adversarial images. It is no defence: an attack made for it gets past.

    detector = bicam.Detector.fit(model, "clean_photos/")
    detector.flag(["a.png", "b.png"])
    """

    model: Model
    seed: int | None = field(repr=False)
    """The secret that the views are drawn from. A detector in format 1 has none."""
    scale: Scale
    threshold: float
    false_alarm_rate: float
    fitted_on: dict[str, Any] = field(repr=False)
    """The model's identity at that time."""

    @classmethod
    def fit(
        cls,
        model: Source,
        clean_images: Images,
        *,
        false_alarm_rate: float = 0.05,
        seed: int | None = None,
        inputs: Extras | None = None,
        batch_size: int | None = None,
        progress: Progress | None = None,
        failures: list[str] | None = None,
    ) -> Detector:
        """Calibrate on a few hundred clean images, like those that it will see.

        Args:
            false_alarm_rate: The most that is flagged of clean images, and of ones with a little
                noise, JPEG compression or blur.
            seed: Only to repeat a fit. By default it is a new secret.
            failures: If given, an unreadable image is noted there and left out.
        """
        check_positive("false_alarm_rate", false_alarm_rate)
        if false_alarm_rate >= 1:
            raise BicamError(f"false_alarm_rate must be below 1, not {false_alarm_rate}")
        seed = secrets.randbits(128) if seed is None else seed
        check_count("seed", seed, least=0)

        def check_enough(count: int) -> None:
            if count < (least := fewest_images(false_alarm_rate)):
                unread = f"; {len(failures)} failed, first {failures[0]}" if failures else ""
                raise BicamError(
                    f"too few calibration images: a false-alarm rate of {false_alarm_rate:g} "
                    f"needs at least {least}, not {count}{unread}"
                )

        sources = list_images(clean_images)
        check_enough(len(sources))
        loaded = load(model)
        extras = rows_of(read_extras(inputs, len(sources)), [0])
        fitted_on = identity.identify(
            loaded, Inputs(loaded.example(sources[0].image)[None], extras)
        )
        loaded = loaded.as_classifier(fitted_on.readout, "the detector")
        if len(fitted_on.readout.names) == 1:
            raise BicamError("the detector compares classes: give two prompts or more")
        views = draw_views(seed)

        def of_each_kind(batch: Batch) -> Tensor:
            """`[images, harmless kinds, features]`."""
            steps = loaded.known_preprocess
            copies = (changed_inputs(kind, batch.inputs, steps, batch.numbers) for kind in HARMLESS)
            return torch.stack([instability(loaded, copy, views) for copy in copies], dim=1)

        batches = loaded.each_batch(
            of_each_kind,
            sources,
            inputs=inputs,
            batch_size=batch_size,
            progress=progress,
            failures=failures,
        )
        rows = list(chain.from_iterable(batches))
        check_enough(len(rows))
        features = torch.stack(rows)
        scale = Scale.of(features[:, HARMLESS.index(CLEAN)])
        threshold = threshold_of(scale.score(features), false_alarm_rate)
        return cls(loaded, int(seed), scale, threshold, false_alarm_rate, fitted_on.fields)

    def scores_of(self, inputs: Inputs) -> Tensor:
        """For one batch of model input."""
        if self.seed is None:  # It was fitted in format 1.
            return self.scale.standardised(version1.instability(self.model, inputs)).mean(-1)
        return self.scale.score(instability(self.model, inputs, draw_views(self.seed)))

    def scored(self, images: Images, **options: Any) -> Iterator[tuple[str | None, float]]:
        """Each image's path and score, as they come. The `options` are as for `fit`."""

        def with_paths(batch: Batch) -> Iterator[tuple[str | None, float]]:
            paths = (item.source for item in batch.items)
            return zip(paths, self.scores_of(batch.inputs).tolist(), strict=True)

        batches = self.model.each_batch(with_paths, list_images(images), **options)
        return chain.from_iterable(batches)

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

    def digest(self) -> str:
        """It changes with the scores that a model's images get."""
        mean, std, offset = self.scale
        return digest([VERSION, self.seed, mean.tolist(), std.tolist(), offset])

    def save(self, path: PathLike) -> None:
        """The file holds the secret seed, so only its owner may read it."""
        tensors = {"mean": self.scale.mean, "std": self.scale.std}
        fields = {
            "seed": self.seed,
            "offset": self.scale.offset,
            "threshold": self.threshold,
            "false_alarm_rate": self.false_alarm_rate,
            "task": self.model.stated_task,
            **self.fitted_on,
        }
        save_tensors(path, "detector", VERSION, tensors, fields, private=True)

    @classmethod
    def load(cls, path: PathLike, model: Source) -> Detector:
        """Open a detector for the model that it was fitted on."""
        tensors, fields = load_tensors(path, "detector", VERSION)
        loaded = replace(load(model), stated_task=fields["task"])
        if other := identity.mismatch(fields, loaded):
            raise BicamError(f"{path} was fitted with {other}")
        return cls(
            loaded,
            fields.get("seed"),
            Scale(tensors["mean"], tensors["std"], fields.get("offset", 0.0)),
            fields["threshold"],
            fields["false_alarm_rate"],
            {name: fields[name] for name in identity.FIELDS if name in fields},
        )
