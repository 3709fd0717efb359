"""One attention call, the same however the model writes it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.tracing import graphs
from bicam.tracing.rules.overrides import damped

ALL = slice(None)
_MASKED = 75.0
"""How far below its row's best a score lies if Swin's mask of -100 was added to it."""


@final
@dataclass
class Attention:
    """`O = A V`, with `A = softmax(S)`. Methods see `[images x windows, heads, tokens, ...]`.

    A fused kernel gives `query`, `key`, `bias` and `scale`. Explicit attention gives `A` as
    `given_weights`, and `S` as `given_scores` unless it mixed its weights after the softmax.
    """

    value: Tensor
    query: Tensor | None = None
    key: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    given_scores: Tensor | None = None
    given_weights: Tensor | None = None
    windowed: bool = False

    @property
    def queries(self) -> int:
        source = self.given_weights if self.query is None else self.query
        assert source is not None
        return source.shape[-2]

    @property
    def is_softmax(self) -> bool:
        """False where heads or several softmaxes were mixed, as in CaiT and ConViT."""
        return self.query is not None or self.given_scores is not None

    @property
    def is_learned_pool(self) -> bool:
        """Whether a small network scores the tokens, with no queries and keys, as in ABMIL.

        That is a part of the head, whether it is written as a matrix product or as a sum. An
        attention pool differs in that it compares its query with keys that are not its values.
        """
        weights = None if self.given_weights is None else self.given_weights.grad_fn
        if weights is None or self.queries >= self.value.shape[-2]:
            return False
        shared = set(graphs.walk(self.value.grad_fn))
        scoring = set(graphs.walk(weights, shared.__contains__)) - shared
        batched = [node for node in scoring if graphs.operation(node) in ("Bmm", "Baddbmm")]
        if any(map(graphs.multiplies, batched)):
            return False
        return not batched or graphs.takes(weights, self.value)

    def output(self, through_weights: float = 1.0, through_values: float = 1.0) -> Tensor:
        """`O`, by the model's own kernel. `A` and `V` get only these shares of their gradients."""
        value = damped(self.value, through_values)
        if self.given_weights is not None:
            return damped(self.given_weights, through_weights) @ value
        assert self.query is not None
        assert self.key is not None
        query, key = damped(self.query, through_weights), damped(self.key, through_weights)
        bias = None if self.bias is None else damped(self.bias, through_weights)
        return F.scaled_dot_product_attention(query, key, value, bias, scale=self.scale)

    def scores(self, rows: slice = ALL) -> Tensor:
        """`S` in float32, for these queries."""
        if self.given_scores is not None:
            return self.given_scores[..., rows, :].detach().float()
        assert self.query is not None
        assert self.key is not None
        query = self.query[..., rows, :].detach().float() * self.scale
        return self.biased(query @ self.key.detach().float().mT, rows)

    def biased(self, scores: Tensor, rows: slice = ALL) -> Tensor:
        """The scores of these queries, with a fused kernel's mask or bias."""
        if self.bias is None:
            return scores
        bias = self.bias.detach() if self.bias.shape[-2] == 1 else self.bias[..., rows, :].detach()
        lowest = -1e4  # A row of -inf would give NaN.
        if bias.dtype == torch.bool:
            return scores.masked_fill(~bias, lowest)
        return scores + bias.clamp(min=lowest)

    def weights(self, rows: slice = ALL, temperature: float = 1.0) -> Tensor:
        """`softmax(S / temperature)`, which is `A ** (1 / temperature)` with each row rescaled."""
        if not self.is_softmax:
            assert self.given_weights is not None
            mixed = self.given_weights[..., rows, :].detach().float()
            sizes = F.normalize(mixed.abs() ** (1 / temperature), p=1, dim=-1)
            return sizes.copysign(mixed) * mixed.abs().sum(-1, keepdim=True)
        scores = self.scores(rows)
        if self.windowed and temperature > 4:  # Below that, a masked weight stays under 1e-8.
            scores = scores.masked_fill(scores < scores.amax(-1, True) - _MASKED, -torch.inf)
        return (scores if temperature == 1 else scores / temperature).softmax(-1)

    def values(self) -> Tensor:
        """`V` on its own, so that keeping it does not keep `Q` and `K`."""
        return self.value.detach().contiguous()

    def regrouped(self, regroup: Callable[[Tensor], Tensor]) -> Attention:
        """With each tensor's leading axes rearranged."""
        names = ("value", "query", "key", "bias", "given_scores", "given_weights")
        tensors = {name: x for name in names if (x := getattr(self, name)) is not None}
        leading = self.value.shape[:-2]
        changes: dict[str, Any] = {
            name: regroup(x.expand(*leading, -1, -1)) for name, x in tensors.items()
        }
        return replace(self, **changes)


Keep = Callable[[Attention], object]
"""Picks, while a layer runs, the little that a method reads of it."""


def weight_gradient(output_gradient: Tensor, values: Tensor) -> Tensor:
    """`g(A)[i, j] = g(O)[i] . V[j]`, in float32. The gradient may have a leading class axis."""
    if output_gradient.ndim == values.ndim:
        return output_gradient.float() @ values.float().mT
    return torch.einsum("...bhid,bhjd->...bhij", output_gradient.float(), values.float())


def through_values(attention: Attention, through_weights: float = 0.0) -> Tensor:
    """`O = sg(A) V` where it can be, for an attention whose keys have no places."""
    can_hold = attention.value.requires_grad and not attention.is_learned_pool
    return attention.output(through_weights if can_hold else 1.0)
