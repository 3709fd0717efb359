"""A word's signed map: its gradient is carried back into the vision tower, and read as BiCAM does.

    y = sum over the word's tokens t of share[t] * (z[t] - the mean of the 50 largest logits)
    map[j] = sum over l, h and all queries i of A[i, j] * (V[j] . g(O)[i]) = V[j] . g(V)[j]

Norms and gates are held. In the language model the attention weights are held too, and in the
tower no gradient goes back through an attention. `share[t]` goes with the token's doubt, `1 - p`,
as in the gradient of the word's probability: an ending that is a given does not count.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.asking.canvas import Canvas, covering
from bicam.asking.chat import Chat, log_probabilities
from bicam.errors import BicamError, check_positive, check_share
from bicam.tracing import USE_SDPA, Flow, PassOptions, Rules, Site, Structure, TowerPass, gradients

RIVALS = 50
RULES = Rules(norms=True, gates=True)


class Settings(NamedTuple):
    depths: Sequence[float] = (1 / 2, 5 / 6)
    """The tower's layers that count lie between these shares of its depth."""
    smoothing: float = 1.0
    """The deviation of a Gaussian blur, in patches."""

    @classmethod
    def of(cls, given: dict[str, Any]) -> Settings:
        if unknown := given.keys() - cls._fields:
            known = ", ".join(cls._fields)
            raise BicamError(f"ask has no setting {min(unknown)!r}; its settings: {known}")
        depths, smoothing = cls(**given)
        if not isinstance(depths, tuple | list) or len(depths) != 2:
            raise BicamError(f"depths is two shares, such as (0.5, 1), not {depths!r}")
        for share in depths:
            check_share("each of depths", share)
        if depths[0] >= depths[1]:
            raise BicamError(f"depths has the lower share first, not {depths!r}")
        if smoothing != 0:
            check_positive("smoothing", smoothing)
        return cls(list(depths), smoothing)


@final
class TracedAnswer:
    """One traced pass over an answer. Each map then costs one backward pass."""

    def __init__(self, chat: Chat, tokens: Sequence[int], settings: Settings) -> None:
        structure = chat.tower.structure
        options = PassOptions(
            flow=Flow.CUT, sites=_between(structure, *settings.depths), rules=RULES
        )
        traced = TowerPass(structure, options)
        self.logits = traced.run(lambda: chat.logits(tokens))
        if not traced.language_calls:
            raise BicamError(
                f"the language model of {chat.model.name} hides its attention: {USE_SDPA}"
            )
        if not self.logits.requires_grad:
            raise BicamError(f"{chat.model.name} reads none of the tower's layers at these depths")
        self._tokens, self._layers, self._smoothing = tokens, traced.layers, settings.smoothing
        self._grid = covering(layer.site.grid for layer in traced.layers)
        self._shape = len(chat.views.boxes), *self._grid.shape
        self.canvas = Canvas(chat.views, self._grid, chat.size)

    def of_word(self, at: slice) -> Tensor:
        logits, tokens = self.logits[at], list(self._tokens[at])
        rivals = logits.topk(min(RIVALS, logits.shape[1])).values.mean(1)
        doubts = -log_probabilities(logits.detach(), tokens).expm1()
        shares = F.normalize(doubts.clamp(min=1e-9), p=1, dim=0)
        return self.of((shares * (logits[range(len(tokens)), tokens] - rivals)).sum())

    def of(self, score: Tensor) -> Tensor:
        """The map of any number that is computed from `logits`. It is linear in that number."""
        leaves = [layer.output for layer in self._layers]
        with torch.autocast(score.device.type, enabled=False), torch.no_grad():
            total = torch.zeros(self._shape)
            for layer, gradient in zip(self._layers, gradients(score, leaves), strict=True):
                terms = (layer.output.float() * gradient).sum((1, 3))
                total += layer.site.grid.move(layer.site.paint(terms), self._grid).cpu()
            return self.canvas.paint(total, self._smoothing)


def _between(structure: Structure, low: float, high: float) -> set[Site]:
    """At least one layer."""
    first = min(int(low * structure.depth + 1e-6), structure.depth - 1)
    end = max(round(high * structure.depth), first + 1)
    return {site for site in structure.sites if first <= site.before < end}
