"""Chefer et al.'s rules for relevance (CVPR 2021).

Each takes an operation's result `c` and its operands, and gives a `Share`: a function from the
result's relevance `R` to each operand's.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Share = Callable[[Tensor], Sequence[Tensor]]


def _divide(a: Tensor, b: Tensor) -> Tensor:
    b = b.to(torch.promote_types(b.dtype, torch.float32))
    return torch.where(b == 0, 0, a / (b + 1e-9)).nan_to_num_(0, 0, 0)


def linear(value: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Share:
    """`R(x[i]) = sum over j of R[j] * p[i, j] / sum over k of p[k, j]`, with `p = max(x w, 0)`.

    It needs only matrix products, since `max(x w, 0) = (|x| |w| + x w) / 2`.
    """

    def share(relevance: Tensor) -> list[Tensor]:
        w, inputs = weight.to(value.dtype), x.to(value.dtype)
        size, magnitude = w.abs(), inputs.abs()
        twice = F.linear(magnitude, size, None if bias is None else -bias.to(w.dtype)).add_(value)
        ratio = _divide(relevance, twice).to(value.dtype)
        return [(ratio @ size).mul_(magnitude).addcmul_(ratio @ w, inputs)]

    return share


def matmul(value: Tensor, a: Tensor, b: Tensor) -> Share:
    """`R(a) = a * ((R / c) @ b^T) / 2`, and `R(b) = b * (a^T @ (R / c)) / 2`."""

    def share(relevance: Tensor) -> list[Tensor]:
        ratio = _divide(relevance, value).div_(2)
        return [(ratio @ b.mT.to(ratio.dtype)).mul_(a), (a.mT.to(ratio.dtype) @ ratio).mul_(b)]

    return share


def einsum(equation: str, *operands: Tensor) -> Share:
    """The rule of a matrix product, whose transposes autograd finds."""

    def share(relevance: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in operands]
            value = torch.einsum(equation, *leaves)
        pulls = torch.autograd.grad(value, leaves, _divide(relevance, value.detach()) / 2)
        return [pull * x.detach() for pull, x in zip(pulls, leaves, strict=True)]

    return share


def add(sequence_first: bool, value: Tensor, a: Tensor, b: Tensor) -> Share:
    """`R(a)` is `ra = a R / c`, rescaled to sum to `sum(R) |sum(ra)| / (|sum(ra)| + |sum(rb)|)`.

    The sums are over one image, and `R(b)` is alike.
    """
    images = 1 if sequence_first and value.ndim == 3 else 0

    def total(x: Tensor) -> Tensor:
        return x.sum([axis for axis in range(x.ndim) if axis != images], keepdim=True)

    def share(relevance: Tensor) -> list[Tensor]:
        ratio = _divide(relevance, value)
        branches = [a * ratio, b * ratio]
        totals = [total(branch) for branch in branches]
        unit = _divide(total(relevance), totals[0].abs() + totals[1].abs())
        return [x * _divide(t.abs() * unit, t) for x, t in zip(branches, totals, strict=True)]

    return share


def halves(value: Tensor, a: Tensor, b: Tensor) -> Share:
    """For `c = a * b`, `R(a) = R(b) = R / 2`."""
    if a.shape != b.shape:  # A hand-written norm's scale takes nothing.
        return lambda relevance: [relevance * (x.shape == value.shape) for x in (a, b)]
    return lambda relevance: [relevance / 2, relevance / 2]


def difference(value: Tensor, a: Tensor, b: Tensor) -> Share:
    """For `c = a - b`, `R(a) = R` and `R(b) = -R`. A hand-written norm's mean takes nothing."""
    if a.shape != b.shape:
        return halves(value, a, b)
    return lambda relevance: [relevance, -relevance]
