"""The tokens halfway up the network, and the space in which they are compared."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from bicam.explanation import Question, model_structure, traced
from bicam.images import Inputs
from bicam.methods import DEFAULT
from bicam.models import Model
from bicam.tracing import Grid, PassOptions, Site, Structure, Tracer, first_tensor

_MOST_CHANNELS = 192
"""Wider tokens are projected to this, so that a photo takes the same room with any model."""
_DAMPING = 0.3
"""Added to every variance, as a share of their mean, so that whitening does not blow up noise."""


class Tokens(NamedTuple):
    values: Tensor
    """`[images, rows, cols, channels]` on the CPU, each at unit length."""
    grid: Grid


def tokens_during[T](work: Callable[[], T], model: Model, inputs: Inputs) -> tuple[T, Tokens]:
    """The result of `work`, whose first pass must be of `inputs`, and that pass's tokens."""
    structure = model_structure(model, inputs.to(model.device), DEFAULT)
    site = _middle(structure)
    block, thread, results = site.block, threading.get_ident(), list[Any]()
    if block is None or not site.after:  # The fast path skips the patches of the last block.
        return work(), _attention_values(model, inputs)
    # Several layers may share one module.
    turn = [s for s in structure.sites if s.block and s.block.module is block.module].index(site)

    def watch(module: nn.Module, _: Any, output: Any) -> None:
        if module is block.module and threading.get_ident() == thread:
            tokens: Any = first_tensor(output)
            # A copy, as the next block may work in place.
            results.append(tokens.clone() if len(results) == turn else None)

    # A hook on the block itself would count as a change to the model, which is then probed again.
    with register_module_forward_hook(watch):
        result = work()
    if len(results) <= turn:  # The model calls the block's `forward` directly.
        return result, _attention_values(model, inputs)
    channels = results[turn].detach().float().movedim(block.channels, 0)
    return result, _laid_out(torch.vmap(block.paint)(channels), block.tokens.grid)


def tokens_of(model: Model, inputs: Inputs) -> Tokens:
    return tokens_during(lambda: model.infer(inputs), model, inputs)[1]


def _middle(structure: Structure) -> Site:
    """Early tokens know only colours and edges, and late ones only the class."""
    sites = [site for site in structure.sites if not site.is_pool] or structure.sites
    return sites[(len(sites) - 1) // 2]


def _attention_values(model: Model, inputs: Inputs) -> Tokens:
    """Where the middle block's result cannot be seen, its `V` stands in, for one more pass."""

    def compute(tracer: Tracer) -> Tensor:
        site = _middle(tracer.structure)
        options = PassOptions(lambda attention: attention.values(), sites=[site])
        (layer,) = tracer.run_general(options).layers
        return site.paint(layer.kept.permute(1, 3, 0, 2).flatten(0, 1))

    channels, tracer = traced(model, inputs, Question(), compute)
    return _laid_out(channels, _middle(tracer.structure).grid)


def _laid_out(channels: Tensor, grid: Grid) -> Tokens:
    values = channels.movedim(0, -1).float()
    if len(channels) > _MOST_CHANNELS:
        values = values @ _projection(len(channels)).to(values.device)
    return Tokens(F.normalize(values, dim=-1).cpu(), grid)


@cache
def _projection(channels: int) -> Tensor:
    """Random directions roughly keep cosines. NumPy promises never to change these numbers."""
    directions = np.random.RandomState(0).standard_normal((channels, _MOST_CHANNELS))
    return torch.linalg.qr(torch.from_numpy(directions)).Q.float()


class Space(NamedTuple):
    """Makes tokens comparable by their cosine, wherever they lie.

    Each loses the usual token of its place. Whitening then plays down what most photos have,
    such as sky and grass.
    """

    usual: Tensor
    """`[rows, cols, channels]`."""
    whitening: Tensor

    @classmethod
    def fit(cls, photos: Sequence[Tensor]) -> Space:
        """From the tokens of some photos, each `[rows, cols, channels]`."""
        tokens = torch.stack([_resized(photo, photos[0].shape[:2]) for photo in photos])
        usual = tokens.mean(0)
        rest = (tokens - usual).flatten(0, 2)
        variances, axes = torch.linalg.eigh((rest.T @ rest / len(rest)).double())
        spread = (variances + _DAMPING * variances.mean()).clamp(min=1e-12).sqrt()
        return cls(usual, (axes / spread @ axes.T).float())

    def describe(self, tokens: Tensor, shape: Sequence[int], cells: Any = slice(None)) -> Tensor:
        """`[cells, channels]` at unit length, for the tokens of these cells of such a grid."""
        usual = _resized(self.usual, shape).flatten(0, 1)[cells]
        return F.normalize((tokens.float() - usual) @ self.whitening, dim=-1)


def _resized(tokens: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(shape) == tokens.shape[:2]:
        return tokens
    resized = F.interpolate(tokens.movedim(-1, 0)[None], tuple(shape), mode="nearest-exact")
    return resized[0].movedim(0, -1)
