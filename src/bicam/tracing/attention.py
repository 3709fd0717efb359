"""One attention call, the same whichever kernel the model uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from bicam.tracing.places import Place


@final
@dataclass
class Attention:
    """Shapes are `[images (x windows), heads, queries, keys or width]`.

    A fused kernel gives `query`, `key` and `bias`; explicit attention gives `known_scores`.
    """

    place: Place
    value: Tensor
    query: Tensor | None = None
    key: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    known_scores: Tensor | None = None

    def scores(self, rows: int | None = None) -> Tensor:
        """`S` in float32, for the first `rows` queries or for all."""
        if self.known_scores is not None:
            return self.known_scores[:, :, :rows].detach().float()
        assert self.query is not None
        assert self.key is not None
        query = self.query[:, :, :rows].detach().float() * self.scale
        scores = query @ self.key.detach().float().mT
        return scores if self.bias is None else scores.add_(self.bias[..., :rows, :].detach())

    def weights(self, rows: int | None = None, temperature: float = 1.0) -> Tensor:
        """`softmax(S / temperature)`. A shifted window's mask keeps its full strength."""
        scores = self.scores(rows)
        if temperature != 1:
            scores = scores / temperature
            if (mask := self.place.shift_mask(scores.device)) is not None:
                scores.unflatten(0, (-1, len(mask))).add_(mask, alpha=1 - 1 / temperature)
        return scores.softmax(-1)

    def values(self) -> Tensor:
        """`V` on its own, so that keeping it does not keep `Q` and `K`."""
        return self.value.detach().contiguous()


Keep = Callable[[Attention], object]
"""Picks, while a layer runs, the little that a method reads of it."""


def weight_gradient(output_gradient: Tensor, values: Tensor) -> Tensor:
    """`g(A)[i, j] = g(O)[i] . V[j]`, in float32. The gradient may have a leading class axis."""
    return torch.einsum("...bhid,bhjd->...bhij", output_gradient.float(), values.float())
