"""The one training loop: seeded, with a checkpoint after each epoch."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from bicam.batching import in_batches
from bicam.errors import BicamError
from bicam.training.checkpoints import Checkpoints

StageProgress = Callable[[int, int, str], None]


def _warm_then_cosine(steps: int, step: int) -> float:
    """The share of the learning rate: it rises over the first tenth, within a falling cosine."""
    return min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


@final
@dataclass(frozen=True)
class Trainer:
    checkpoints: Checkpoints
    device: torch.device
    mixed: bool
    seed: int
    batch_size: int
    progress: StageProgress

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
        total, at_once = epochs * per_epoch, self.batch_size
        schedule = LambdaLR(optimiser, partial(_warm_then_cosine, total))
        done = self.checkpoints.resume(stage, trained, optimiser)
        schedule.last_epoch = done * per_epoch  # It counts steps.
        for epoch in range(done, epochs):
            torch.manual_seed(self.seed * 100_003 + epoch)
            order = torch.randperm(count).split(self.batch_size)
            for step, batch in enumerate(batches(order), epoch * per_epoch):
                optimiser.zero_grad()
                at_once = self._accumulate(stage, loss, batch, [*trained.parameters()], at_once)
                nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
                optimiser.step()
                schedule.step()
                self.progress(step + 1, total, stage)
            self.checkpoints.save(stage, epoch + 1, trained, optimiser)
        optimiser.zero_grad()
        trained.requires_grad_(False).eval()

    def _accumulate(
        self,
        stage: str,
        loss: Callable[[Any], Tensor],
        batch: Sequence[Tensor],
        weights: list[nn.Parameter],
        at_once: int,
    ) -> int:
        """Set the gradients of the batch's mean loss, in parts if need be. Gives their size."""
        count = len(batch[0])

        def gradients(part: list[int]) -> tuple[int, Sequence[Tensor | None]]:
            with self.autocast():
                value = loss([tensor[part] for tensor in batch])
            if not value.isfinite():
                raise BicamError(f"the {stage} loss is not finite: lower the learning rate")
            share = value * (len(part) / count)
            return len(part), torch.autograd.grad(share, weights, allow_unused=True)

        sizes = []
        for size, found in in_batches(gradients, range(count), lambda _: at_once):
            sizes.append(size)
            for weight, gradient in zip(weights, found, strict=True):
                if gradient is not None:
                    weight.grad = (
                        gradient.contiguous() if weight.grad is None else weight.grad + gradient
                    )
        return at_once if len(sizes) == 1 else max(sizes)
