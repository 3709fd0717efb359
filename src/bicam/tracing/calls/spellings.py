"""The ways to write attention, each brought to `weights [..., Q, K] @ values [..., K, D]`."""

import string
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.errors import BicamError
from bicam.tracing.calls.attention import Attention

Move = Callable[[Tensor], Tensor]


class Product(NamedTuple):
    """How to turn a product's two operands into that form, and its result back."""

    weights: Move
    values: Move
    back: Move


def _same(x: Tensor) -> Tensor:
    return x


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


AS_WRITTEN = Product(_same, _same, _same)
TRANSPOSED = Product(_transposed, _transposed, _transposed)
"""`V^T A^T`, as models with channels first write it."""


def einsum_product(equation: str, ranks: tuple[int, int], weights_at: int) -> Product | None:
    """None unless it sums over one axis, the keys, and keeps one that only the values have."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if "..." in equation:
        count = max(rank - len(term) + 3 for rank, term in zip(ranks, terms, strict=True))
        spelled = "".join([c for c in string.ascii_letters if c not in equation][:count])
        *terms, output = (term.replace("...", spelled) for term in (*terms, output))
    weights, values = terms[weights_at], terms[1 - weights_at]
    key = [axis for axis in weights + values if axis not in output]
    width = [axis for axis in values if axis in output and axis not in weights]
    if not arrow or len(key) != 2 or key[0] != key[1] or len(width) != 1:
        return None
    if tuple(map(len, terms)) != ranks:
        return None
    query = [axis for axis in weights if axis not in values][-1:]
    groups = [axis for axis in weights if axis not in key + query]

    def to(have: str, want: list[str]) -> Move:
        """Reorder the axes, and add one of length 1 for each that is missing."""
        order = [have.index(axis) for axis in want if axis in have]
        index = tuple(slice(None) if axis in have else None for axis in want)
        return lambda x: x.permute(order)[index]

    result = groups + query + width
    return Product(
        to(weights, [*groups, *(query or ["-"]), key[0]]),
        to(values, [*groups, key[0], *width]),
        lambda x: (x if query else x.squeeze(-2)).permute([result.index(a) for a in output]),
    )


def fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention:
    """From the arguments of `scaled_dot_product_attention`."""
    if is_causal:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
        query, key, value = (x.expand(*leading, -1, -1) for x in (query, key, value))
    if attn_mask is not None:
        attn_mask = torch.atleast_2d(attn_mask)
    return Attention(
        value, query, key, attn_mask, query.shape[-1] ** -0.5 if scale is None else scale
    )


def multi_head(*args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """`nn.MultiheadAttention` step by step, since torch shows it as one opaque call."""
    query, key, value, _, heads, weight, bias, bias_k, _, zero, _, out_weight, out_bias = args
    if bias_k is not None or zero or query.ndim != 3:
        raise BicamError(
            "nn.MultiheadAttention is not understood with add_bias_kv, with add_zero_attn or "
            "without a batch axis"
        )
    if query is key is value and weight is not None:
        parts = F.linear(query.transpose(0, 1), weight, bias).chunk(3, -1)
    else:
        separate = [options[f"{name}_proj_weight"] for name in "qkv"]
        weights = separate if weight is None else weight.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        each = zip((query, key, value), weights, biases, strict=True)
        parts = tuple(F.linear(x.transpose(0, 1), w, b) for x, w, b in each)
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    mask = _joined_masks(options["attn_mask"], options["key_padding_mask"], q)
    chances = None
    if options["need_weights"]:
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
        chances = (scores if mask is None else scores + mask).softmax(-1)
        output = chances @ v
        chances = chances.mean(1) if options["average_attn_weights"] else chances
    else:
        output = F.scaled_dot_product_attention(q, k, v, mask)
    output = F.linear(output.transpose(1, 2).flatten(2), out_weight, out_bias)
    return output.transpose(0, 1), chances


def _joined_masks(pairs: Tensor | None, padding: Tensor | None, query: Tensor) -> Tensor | None:
    """What is added to the scores. In both masks, true means hidden."""
    masks = []
    if pairs is not None:
        masks.append(pairs if pairs.ndim == 2 else pairs.unflatten(0, query.shape[:2]))
    if padding is not None:
        masks.append(padding[:, None, None])
    added = [torch.where(m, -torch.inf, 0.0) if m.dtype == torch.bool else m for m in masks]
    return sum(added[1:], added[0]).to(query.dtype) if added else None
