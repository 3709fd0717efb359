"""One version of one photo (clean, harmlessly changed or attacked), as a job for the runner."""

import io
import zlib
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bicam.adversarial.attacking import as_image, perturb, png
from bicam.adversarial.instability import instability
from bicam.explanation import explain
from bicam.images import Inputs
from bicam.models import Model
from bicam.runs import PROVENANCE, Job, Task, storable

CLEAN, NOISE, JPEG = "clean", "noise", "jpeg"
NOISE_BUDGET, JPEG_QUALITY = 8, 75
_RANDOM = (NOISE, "pgd")
"""The versions that draw random numbers, which the file's name seeds."""


class Trial(NamedTuple):
    version: str
    path: Path
    truth: tuple[int, ...]

    def task(self) -> Task:
        path = storable(str(self.path))
        names = {"key": f"{self.version}|{path}", "version": self.version, "path": path}
        seeded_by = self.path.name if self.version.partition(":")[0] in _RANDOM else None
        return Task(self, names, (str(self.path),), (self.version, self.truth, seeded_by))


def split_attack(version: str) -> tuple[str, int]:
    kind, _, budget = version.partition(":")
    return kind, int(budget or 8)


@final
@dataclass
class Trials(Job):
    model: Model
    classes: int
    seed: int
    batch_size: int

    cumulative = True
    schema = pa.schema(
        {
            "key": pa.string(),
            "version": pa.string(),
            "path": pa.string(),
            "wrong": pa.bool_(),
            "instability": pa.list_(pa.float32()),
            "pnr": pa.float32(),
            "confidence": pa.float32(),
            "squeezing": pa.float32(),
            "png": pa.binary(),
            "error": pa.string(),
            **PROVENANCE,
        }
    )

    def read(self, trial: Trial) -> tuple[Trial, Tensor]:
        steps = self.model.require_preprocess()
        return trial, steps.pixels(steps.read(trial.path))[0]

    def process(self, decoded: list[tuple[Trial, Tensor]]) -> list[dict[str, Any]]:
        groups = groupby(decoded, key=lambda entry: entry[0].version)
        return [row for _, group in groups for row in self._rows(*zip(*group, strict=True))]

    def _changed(self, trials: tuple[Trial, ...], pixels: Tensor) -> Tensor:
        version = trials[0].version
        seeds = [
            zlib.crc32(storable(f"{self.seed} {trial.path.name}").encode()) for trial in trials
        ]
        if version == CLEAN:
            return pixels
        if version == NOISE:
            noise = [
                np.random.default_rng(s).integers(-NOISE_BUDGET, NOISE_BUDGET + 1, pixels.shape[1:])
                for s in seeds
            ]
            return (pixels + torch.from_numpy(np.stack(noise))).clamp(0, 255).byte()
        if version == JPEG:
            return torch.stack([_through_jpeg(image) for image in pixels])
        truth = torch.zeros(len(trials), self.classes, dtype=torch.bool)
        for row, trial in zip(truth, trials, strict=True):
            row[list(trial.truth)] = True
        kind, budget = split_attack(version)
        return perturb(self.model, kind, Inputs(pixels), truth, budget, None, seeds)

    def _rows(self, trials: tuple[Trial, ...], clean: tuple[Tensor, ...]) -> list[dict[str, Any]]:
        pixels = self._changed(trials, torch.stack(clean))
        inputs = self.model.require_preprocess().normalise(pixels)
        result = explain(self.model, inputs, method="bicam")
        halved = F.interpolate(inputs, scale_factor=0.5, mode="bilinear", antialias=True)
        restored = F.interpolate(halved, inputs.shape[2:], mode="bilinear")
        squeezed = result.readout.probabilities(self.model.infer(Inputs(restored)).columns.cpu())
        change = (squeezed - result.probabilities).abs().sum(1)
        features = instability(self.model, Inputs(inputs))
        attacked = trials[0].version not in (CLEAN, NOISE, JPEG)
        return [
            {
                "wrong": int(result.classes[i]) not in trial.truth,
                "instability": features[i].tolist(),
                "pnr": float(result.pnr[i]),
                "confidence": float(result.probabilities[i].max()),
                "squeezing": float(change[i]),
                "png": png(as_image(pixels[i])) if attacked else None,
            }
            for i, trial in enumerate(trials)
        ]


def _through_jpeg(pixels: Tensor) -> Tensor:
    buffer = io.BytesIO()
    as_image(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY)
    return torch.from_numpy(np.atleast_3d(np.array(Image.open(buffer)))).permute(2, 0, 1)
