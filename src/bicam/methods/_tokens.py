"""Each token's own term, beside the attention's: for pooled patches, and for the thorough map.

term[j] = the mean over blocks of result[j] . g(result)[j]
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bicam.errors import BicamError
from bicam.methods.bicam import WINDOW, evidence
from bicam.tracing import PassOptions, PassResult, Read, Tracer

SCRATCH = 2.5
"""A token this many times as long as the median is the model's scratch space."""


class Terms(NamedTuple):
    """A pass, and how its gradients `at` some tensors give the two terms."""

    result: PassResult
    at: list[Tensor]
    attended: Read
    tokens: Read


def _blocks(result: PassResult) -> PassResult:
    """The layers whose result is their input's tokens, as a pool's is not."""
    return PassResult(result.logits, [layer for layer in result.layers if not layer.site.is_pool])


def both_terms(tracer: Tracer, options: PassOptions, centring: float) -> Terms:
    """The tokens' terms come from all the chosen sites, and the attention's from the window's."""
    structure, result = tracer.structure, tracer.run_general(options._replace(keeps_blocks=True))
    window, blocks = structure.last_share(WINDOW), _blocks(result)
    if not blocks.layers:
        raise BicamError(f"{tracer.model.name} has only a pool, and no blocks with tokens to read")
    upper = PassResult(result.logits, [layer for layer in result.layers if layer.site in window])
    results = [layer.result for layer in blocks.layers]

    def attended(gradients: Sequence[Tensor]) -> Tensor:
        term = evidence(upper, gradients[len(results) :], structure.rows, centring)
        return upper.grid.move(term, result.grid)

    def tokens(gradients: Sequence[Tensor]) -> Tensor:
        term = blocks.token_terms(results, gradients[: len(results)]) / len(results)
        return blocks.grid.move(term, result.grid)

    return Terms(result, results + [layer.output for layer in upper.layers], attended, tokens)


def trust(result: PassResult) -> Tensor:
    """`min(1, SCRATCH / r)^2` per cell, where `r` is its tokens' greatest relative length.

    A model turns a few background patches into scratch space, whatever they show. Their terms are
    large in every layer, also before their length grows.
    """
    ratios = []
    for layer in _blocks(result).layers:
        block = layer.site.block
        assert block is not None
        lengths = block.paint(layer.result.detach().float().norm(dim=block.channels))
        median = lengths.flatten(1).median(1).values[:, None, None]
        ratio, grid = lengths / median.clamp(min=1e-30), block.tokens.grid
        covered = grid.move(torch.ones_like(ratio), result.grid)
        ratios.append((grid.move(ratio, result.grid) / covered.clamp(min=1e-30)).cpu())
    return (SCRATCH / torch.stack(ratios).amax(0).clamp(min=SCRATCH)).square()
