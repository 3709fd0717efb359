"""Checking that each token stands for the part of the input on which its value is drawn."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.models import Model
from bicam.tracing.attention import Attention
from bicam.tracing.passes import recorded
from bicam.tracing.places import Place
from bicam.tracing.watcher import Call, Compute, Enough, Watcher


class _Stem(Watcher):
    """Everything before the first block, in the graph."""

    tokens: Tensor

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return recorded(function, *args, **kwargs)

    def run_block(self, call: Call) -> Any:
        self.tokens = call.args[0]
        raise Enough

    def attend(self, attention: Attention, compute: Compute) -> Tensor:
        return compute(False)


def check_alignment(
    model: Model, modules: list[nn.Module], image: Tensor, place: Place, span: tuple[float, float]
) -> None:
    """Refuse a `forward` that crops, pads, flips or reorders. Resizing moves nothing."""
    stem, image = _Stem(), image.clone().requires_grad_()
    with suppress(Enough, RuntimeError):  # A stem that goes through NumPy cannot be followed.
        stem.watch(modules, model, image)
    if not hasattr(stem, "tokens") or not stem.tokens.requires_grad:
        return
    (rows, cols), width = place.grid, stem.tokens.shape[-1]
    direction = torch.randn(width, generator=torch.Generator().manual_seed(0)).to(image.device)
    for row, col in ((0, 0), (0, cols - 1), (rows - 1, cols - 1)):
        with torch.enable_grad():
            token = stem.tokens.reshape(-1, width)[place.prefix + row * cols + col]
            (gradient,) = torch.autograd.grad(token, image, direction, retain_graph=True)
        pull = gradient[0].abs().amax(0).cpu()
        reached = (pull > 0.1 * pull.max()).nonzero()
        if not len(reached) or not all(
            _fits(reached[:, axis], cell, span[axis] * side, side)
            for axis, (cell, side) in enumerate(zip((row, col), pull.shape, strict=True))
        ):
            raise BicamError(
                f"{model.name} crops, pads, flips or reorders its patches inside forward, so a map "
                "would not line up: move any crop into preprocess, and put extra tokens first"
            )


def _fits(reached: Tensor, cell: int, size: float, side: int) -> bool:
    """Are the pixels that reach a token centred on its cell? Larger fields get more slack."""
    low, high = int(reached.min()), int(reached.max()) + 1
    expected = (cell * size + min((cell + 1) * size, side)) / 2
    return abs((low + high) / 2 - expected) <= size / 4 + abs(high - low - size) / 2
