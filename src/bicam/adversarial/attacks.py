"""Untargeted attacks on pixels in [0, 1]. Every result is a valid 8-bit image."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Classifier = Callable[[Tensor], Tensor]
"""Pixels [images, channels, H, W] in [0, 1] to logits [images, classes]."""


def margin(logits: Tensor, truth: Tensor, reduce: Callable[..., Tensor] = torch.amax) -> Tensor:
    """How far the true classes (a boolean mask) lead the others. Negative means fooled."""
    true, false = logits.masked_fill(~truth, -torch.inf), logits.masked_fill(truth, -torch.inf)
    return reduce(true, dim=1) - reduce(false, dim=1)


log_odds = partial(margin, reduce=torch.logsumexp)
"""The attacks' loss. Its gradient points as the cross-entropy's does, and cannot underflow."""


def to_8_bit(pixels: Tensor) -> Tensor:
    """Round to the nearest 8-bit value and let the gradient through."""
    return (pixels.detach().clamp(0, 1) * 255).round() / 255 + (pixels - pixels.detach())


def descend(
    loss: Callable[[Tensor], Tensor],
    clean: Tensor,
    start: Tensor,
    *,
    budget: int,
    steps: int,
    stride: float,
    momentum: float = 0.0,
) -> Tensor:
    """Signed gradient descent, keeping every pixel within `budget` levels (of 255) of `clean`."""
    low, high = (clean - budget / 255).clamp(min=0), (clean + budget / 255).clamp(max=1)
    pixels, velocity = start.clamp(low, high), torch.zeros_like(clean)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(loss(pixels.requires_grad_()).sum(), pixels)
        size = gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)
        velocity = momentum * velocity + gradient / size
        pixels = (pixels.detach() - stride / 255 * velocity.sign()).clamp(low, high)
    return to_8_bit(pixels)


def pgd(
    classify: Classifier, clean: Tensor, truth: Tensor, noise: Tensor, budget: int, steps: int = 10
) -> Tensor:
    """Madry et al., ICLR 2018. `noise`, uniform in [-1, 1], gives the random start."""
    return descend(
        lambda pixels: log_odds(classify(pixels), truth),
        clean,
        clean + noise * budget / 255,
        budget=budget,
        steps=steps,
        stride=2.5 * budget / steps,
    )


def mi_fgsm(
    classify: Classifier, clean: Tensor, truth: Tensor, budget: int, steps: int = 10
) -> Tensor:
    """Dong et al., CVPR 2018, with momentum 1."""
    return descend(
        lambda pixels: log_odds(classify(pixels), truth),
        clean,
        clean,
        budget=budget,
        steps=steps,
        stride=budget / steps,
        momentum=1.0,
    )


def fgsm(classify: Classifier, clean: Tensor, truth: Tensor, budget: int) -> Tensor:
    """Goodfellow et al., ICLR 2015: the whole budget in one step."""
    return mi_fgsm(classify, clean, truth, budget, steps=1)


def carlini_wagner(classify: Classifier, clean: Tensor, truth: Tensor, steps: int = 50) -> Tensor:
    """Carlini and Wagner, IEEE S&P 2017: minimise `|change|^2 + max(margin, -0.1)` in tanh space.

    The model sees each iterate rounded to 8 bits, and the closest one that fools it is kept.
    The confidence of 0.1 keeps it fooled under another batch size or kernel.
    """
    confidence = 0.1
    free = torch.atanh((2 * clean - 1) * 0.999).requires_grad_()
    optimiser = torch.optim.Adam([free], lr=0.01)
    best, shortest = clean.clone(), clean.new_full((len(clean),), torch.inf)
    for _ in range(steps):
        pixels = (free.tanh() + 1) / 2
        rounded = to_8_bit(pixels)
        lead = margin(classify(rounded), truth)
        loss = (pixels - clean).square().sum() + lead.clamp(min=-confidence).sum()
        (free.grad,) = torch.autograd.grad(loss, free)
        optimiser.step()
        distance = (rounded.detach() - clean).square().sum((1, 2, 3))
        better = (lead <= -confidence) & (distance < shortest)
        shortest = torch.where(better, distance, shortest)
        best = torch.where(better[:, None, None, None], rounded.detach(), best)
    return best
