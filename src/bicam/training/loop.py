"""The one training loop: seeded, with a checkpoint after each epoch."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import torch
from torch import Tensor, nn

from bicam.errors import BicamError, failing_as
from bicam.files import stamp, unstamp, writing

VERSION = 1
CHECKPOINTS = "checkpoint-*.pt"
Progress = Callable[[int, int, str], None]


@final
@dataclass(frozen=True)
class Trainer:
    folder: Path
    settings: dict[str, Any]
    device: torch.device
    mixed: bool
    seed: int
    batch_size: int
    progress: Progress

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed)

    def fit(
        self,
        stage: str,
        groups: Sequence[tuple[nn.Module, float]],
        count: int,
        batches: Callable[[Sequence[Tensor]], Iterable[Any]],
        loss: Callable[[Any], Tensor],
        epochs: int,
    ) -> None:
        """Minimise `loss` over `count` items by AdamW; `groups` pairs modules with learning rates.

        `batches` loads the batches of these indices. Each epoch has its own seed, so a resumed
        run ends where an unbroken one does.
        """
        trained = nn.ModuleList(module for module, _ in groups).requires_grad_(True).train()
        rates = [{"params": list(module.parameters()), "lr": rate} for module, rate in groups]
        optimiser = torch.optim.AdamW(rates, weight_decay=0.05, foreach=True)
        per_epoch = math.ceil(count / self.batch_size)
        total, path = epochs * per_epoch, self.folder / CHECKPOINTS.replace("*", stage)
        for epoch in range(self._resume(path, trained, optimiser), epochs):
            torch.manual_seed(self.seed * 100_003 + epoch)
            order = torch.randperm(count).split(self.batch_size)
            for step, batch in enumerate(batches(order), epoch * per_epoch):
                warm, cool = (
                    min(1, 10 * (step + 1) / total),
                    (1 + math.cos(math.pi * step / total)) / 2,
                )
                for group, (_, rate) in zip(optimiser.param_groups, groups, strict=True):
                    group["lr"] = rate * warm * cool
                with self.autocast():
                    value = loss(batch)
                if not value.isfinite():
                    raise BicamError(f"the {stage} loss is not finite: lower the learning rate")
                optimiser.zero_grad()
                value.backward()
                nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
                optimiser.step()
                self.progress(step + 1, total, stage)
            state = {"weights": trained.state_dict(), "optimiser": optimiser.state_dict()}
            state["about"] = stamp("checkpoint", VERSION, {**self.settings, "done": epoch + 1})  # type: ignore[assignment]
            with writing(path) as scratch, scratch.open("wb") as file:
                torch.save(state, file)
        optimiser.zero_grad()
        trained.requires_grad_(False).eval()

    def _resume(self, path: Path, trained: nn.Module, optimiser: torch.optim.Optimizer) -> int:
        if not path.exists():
            return 0
        with failing_as(f"cannot read {path}"):
            state = torch.load(path, self.device, weights_only=True)
        about = unstamp(state["about"], "checkpoint", VERSION, path)
        done = about.pop("done")
        if about != json.loads(json.dumps(self.settings)):
            raise BicamError(f"{path} is from other settings: repeat them, or give another folder")
        trained.load_state_dict(state["weights"])
        optimiser.load_state_dict(state["optimiser"])
        return done
