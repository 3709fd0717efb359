"""One version of one photo (clean, harmlessly changed or attacked), as jobs for the runner.

`VersionJob` makes the versions, which is slow and needs no detector. `ScreeningJob` scores them.
"""

import hashlib
import zlib
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, final

import pyarrow as pa
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bicam.adversarial.attacking import as_image, perturb, png
from bicam.adversarial.detector import Detector
from bicam.adversarial.harmless import HARMLESS, NOISE, changed
from bicam.explanation import explain
from bicam.images import Inputs, as_bytes
from bicam.models import Model
from bicam.runs import PROVENANCE, Job, Task, storable

VERSION = 2
"""It rises when an attack, or a harmless change, gives other pixels."""
_RANDOM = (NOISE, "pgd")
"""The versions that draw random numbers, which the file's name seeds."""
_NAMES = {"key": pa.string(), "version": pa.string(), "path": pa.string()}


class PhotoVersion(NamedTuple):
    version: str
    path: Path
    truth: tuple[int, ...]
    attacked: Path | None = None
    """The attack's PNG, once it is made."""

    def task(self) -> Task:
        path = storable(str(self.path))
        names = {"key": f"{self.version}|{path}", "version": self.version, "path": path}
        seeded_by = self.path.name if self.version.partition(":")[0] in _RANDOM else None
        made = hashlib.sha256(self.attacked.read_bytes() if self.attacked else b"").hexdigest()
        return Task(self, names, (str(self.path),), (self.version, self.truth, seeded_by, made))

    def seed(self, run_seed: int) -> int:
        return zlib.crc32(storable(f"{run_seed} {self.path.name}").encode())

    def pixels(self, model: Model, run_seed: int) -> Tensor:
        """As bytes. An attack that is yet to be made has the clean ones."""
        if self.attacked:
            return as_bytes(Image.open(self.attacked))
        steps = model.require_preprocess()
        clean, _ = steps.pixels(steps.read(self.path))
        if self.version in HARMLESS:
            return changed(self.version, clean, self.seed(run_seed))
        return clean


def split_attack(version: str) -> tuple[str, int]:
    kind, _, budget = version.partition(":")
    return kind, int(budget or 8)


@final
@dataclass
class VersionJob(Job):
    model: Model
    classes: int
    seed: int
    batch_size: int

    cumulative = True
    schema = pa.schema(
        {
            **_NAMES,
            "wrong": pa.bool_(),
            "pnr": pa.float32(),
            "confidence": pa.float32(),
            "squeezing": pa.float32(),
            "png": pa.binary(),
            "error": pa.string(),
            **PROVENANCE,
        }
    )

    def read(self, item: PhotoVersion) -> tuple[PhotoVersion, Tensor]:
        return item, item.pixels(self.model, self.seed)

    def process(self, decoded: list[tuple[PhotoVersion, Tensor]]) -> list[dict[str, Any]]:
        groups = groupby(decoded, key=lambda entry: entry[0].version)
        return [row for _, group in groups for row in self._rows(*zip(*group, strict=True))]

    def _attacked(self, items: tuple[PhotoVersion, ...], pixels: Tensor) -> Tensor:
        truth = torch.zeros(len(items), self.classes, dtype=torch.bool)
        for row, item in zip(truth, items, strict=True):
            row[list(item.truth)] = True
        kind, budget = split_attack(items[0].version)
        seeds = [item.seed(self.seed) for item in items]
        return perturb(self.model, kind, Inputs(pixels), truth, budget, None, seeds)

    def _rows(
        self, items: tuple[PhotoVersion, ...], each: tuple[Tensor, ...]
    ) -> list[dict[str, Any]]:
        is_attack = items[0].version not in HARMLESS
        pixels = self._attacked(items, torch.stack(each)) if is_attack else torch.stack(each)
        inputs = self.model.require_preprocess().normalise(pixels)
        result = explain(self.model, inputs, method="bicam")
        halved = F.interpolate(inputs, scale_factor=0.5, mode="bilinear", antialias=True)
        restored = F.interpolate(halved, inputs.shape[2:], mode="bilinear")
        squeezed = result.readout.probabilities(self.model.infer(Inputs(restored)).columns.cpu())
        change = (squeezed - result.probabilities).abs().sum(1)
        return [
            {
                "wrong": int(result.classes[i]) not in item.truth,
                "pnr": float(result.pnr[i]),
                "confidence": float(result.probabilities[i].max()),
                "squeezing": float(change[i]),
                "png": png(as_image(pixels[i])) if is_attack else None,
            }
            for i, item in enumerate(items)
        ]


@final
@dataclass
class ScreeningJob(Job):
    model: Model
    detector: Detector
    seed: int
    batch_size: int

    cumulative = True
    schema = pa.schema({**_NAMES, "detector": pa.float64(), "error": pa.string(), **PROVENANCE})

    def read(self, item: PhotoVersion) -> Tensor:
        return self.model.require_preprocess().normalise(item.pixels(self.model, self.seed))

    def process(self, decoded: list[Tensor]) -> list[dict[str, Any]]:
        scores = self.detector.scores_of(Inputs(torch.stack(decoded)))
        return [{"detector": score} for score in scores.tolist()]
