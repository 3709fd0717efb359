"""`bicam+`, this project's method: BiCAM's sum at BiCAM's cost, with four changes.

    y = z_c - rivals * logsumexp of the other logits          (on a sigmoid head, y = z_c)
    e[i, j] = V[j] . g(O)[i], under LibraGrad's rules for norms and gates
    map[j] = sum over l, h, i of alpha[i, j] * (e[i, j] - centring * sum_k alpha[i, k] e[i, k])

with `alpha = softmax(S / temperature)` over the last two thirds of the layers, then smoothed.

`direct` adds each pooled patch's own token . gradient. `thorough` lets the gradient back through
attention, so that every model has such terms. `fine` lets it through `V` down to the input, and
adds each pixel's term.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bicam.errors import BicamError, check_positive, check_share, check_switch
from bicam.methods._method import Cost, Method
from bicam.methods._pixels import blurred, fine_grid, hides_evidence, pixel_terms
from bicam.methods._tokens import both_terms, trust
from bicam.methods.bicam import WINDOW, evidence, rules_for, tempered
from bicam.tracing import Flow, PassOptions, Pooling, Rules, Structure, Tracer

RIVALS = 0.7
DIRECT = 2.0
"""With `direct`, the weight of the patches' own terms beside the attention's."""
DIRECT_SPREAD = 0.4
"""With `direct`, the share of its true gradient that a norm's spread gets."""

# The thorough map's constants. docs/methods.md has its steps.
FINEST_OF = 5 / 6
"""Its grid is the finest among this share of the last layers: a first stage's cells are noise."""
THROUGH_SPREAD, THROUGH_WEIGHTS = 0.3, 0.25
"""The shares of their true gradients that a norm's spread and attention's weights get.

At 0 the map misses how a model adjusts to a removal, and at 1 it is noisy.
"""
POOLED_GATES, POOLED_VALUES = 0.5, 0.6
"""The same for gates and for attention's values, where the head reads the patches themselves."""
CLAMP_QUANTILE = 0.95
"""The tokens' terms are limited to this quantile of their sizes."""


class Tuning(NamedTuple):
    temperature: float
    centring: float
    smoothing: float


def _smoothed(maps: Tensor, share: float) -> Tensor:
    """Along each axis, that share of a cell comes from its two neighbours. The edges repeat."""

    def mixing(cells: int) -> Tensor:
        own = torch.eye(cells)
        padded = torch.cat([own[:1], own, own[-1:]])
        return ((1 - share) * own + share / 2 * (padded[:-2] + padded[2:])).to(maps)

    with torch.autocast(maps.device.type, enabled=False):
        return mixing(maps.shape[-2]) @ maps @ mixing(maps.shape[-1]).T


def _thorough(tracer: Tracer, rules: Rules, rivals: float, tuning: Tuning) -> Tensor:
    structure = tracer.structure
    finest = max(site.grid.size for site in structure.last_share(FINEST_OF))
    sites = {site for site in structure.sites if site.grid.size <= finest}
    rules = rules._replace(through_spread=THROUGH_SPREAD, through_weights=THROUGH_WEIGHTS)
    if not structure.rows and structure.pooling is not Pooling.ATTENTION:
        rules = rules._replace(through_gates=POOLED_GATES, through_values=POOLED_VALUES)
    options = PassOptions(tempered(structure.rows, tuning.temperature), Flow.FULL, sites, rules)
    terms = both_terms(tracer, options, tuning.centring)
    result, scores = terms.result, tracer.scores(terms.result.logits, rivals)
    both = result.maps(
        scores, lambda g: torch.stack([terms.attended(g), terms.tokens(g)], 1), terms.at
    )
    attended, tokens = both.unbind(2)
    weights = trust(result)[:, None].to(tokens.device)
    attended, tokens = attended * weights, tokens * weights
    limit = tokens.abs().flatten(2).quantile(CLAMP_QUANTILE, dim=2)[..., None, None]
    tokens = tokens.clamp(-limit, limit)
    sizes = [term.abs().sum((2, 3), keepdim=True) for term in (attended, tokens)]
    tokens = tokens * sizes[0] / sizes[1].clamp(min=1e-30)
    return (attended + 2 * tokens) / 3


def _direct(tracer: Tracer, rules: Rules, rivals: float, tuning: Tuning) -> Tensor:
    structure, rules = tracer.structure, rules._replace(through_spread=DIRECT_SPREAD)
    keep, sites = tempered(structure.rows, tuning.temperature), structure.last_share(WINDOW)
    terms = both_terms(tracer, PassOptions(keep, Flow.CUT, sites, rules), tuning.centring)
    scores = tracer.scores(terms.result.logits, rivals)
    return terms.result.linear_maps(
        scores, lambda g: terms.attended(g) + DIRECT * terms.tokens(g), terms.at
    )


def _suits_direct(structure: Structure) -> bool:
    """Whether the head pools the patches of windows or stages, as Swin's does.

    A value has no zero for their terms to be measured from.
    """
    if structure.rows or structure.pooling is not Pooling.MIXED or structure.readout.has_values:
        return False
    sites = structure.last_share(WINDOW)
    return all(site.block for site in sites) and not all(site.is_pool for site in sites)


def _is_fine(
    structure: Structure, modules: Iterable[nn.Module], settings: Mapping[str, Any]
) -> bool:
    if settings["fine"] is None and not settings["direct"]:
        return hides_evidence(structure, modules)
    return bool(settings["fine"])


def _fine(tracer: Tracer, rules: Rules, rivals: float, tuning: Tuning) -> Tensor:
    """The usual sum and the pixels' terms, from one pass whose gradient reaches the input."""
    structure, pixels = tracer.structure, tracer.inputs.pixels.clone().requires_grad_()
    grid = tracer.own_grid = fine_grid(pixels.shape[2:])
    keep, sites = tempered(structure.rows, tuning.temperature), structure.last_share(WINDOW)
    result = tracer.run_general(PassOptions(keep, Flow.VALUES, sites, rules), pixels)

    def read(gradients: Sequence[Tensor]) -> Tensor:
        attended = evidence(result, gradients[1:], structure.rows, tuning.centring)
        return blurred(pixel_terms(pixels, gradients[0], grid) + result.grid.move(attended, grid))

    at = [pixels] + [layer.output for layer in result.layers]
    return result.maps(tracer.scores(result.logits, rivals), read, at)


def _usual(structure: Structure, thorough: bool) -> Tuning:
    """Where a pool's attention alone makes the map, it needs other settings than a stack does."""
    if structure.pooling is not Pooling.ATTENTION:
        return Tuning(temperature=2.0, centring=0.5, smoothing=0.2 if thorough else 0.25)
    if structure.has_class_attention:
        return Tuning(temperature=2.0, centring=0.0, smoothing=0.5)
    return Tuning(temperature=4.0, centring=0.75, smoothing=0.5)


def bicam_plus(
    tracer: Tracer,
    *,
    thorough: bool = False,
    fine: bool | None = None,
    direct: bool | None = None,
    balanced: bool = True,
    rivals: float = RIVALS,
    temperature: float | None = None,
    centring: float | None = None,
    smoothing: float | None = None,
) -> Tensor:
    structure, given = tracer.structure, (temperature, centring, smoothing)
    pairs = zip(given, _usual(structure, thorough), strict=True)
    tuning = Tuning(*(usual if own is None else own for own, usual in pairs))
    rows, rules = structure.rows, rules_for(structure, balanced)
    if [thorough, fine, direct].count(True) > 1:
        raise BicamError("thorough, fine and direct are three kinds of map: choose one")
    if thorough:
        return _smoothed(_thorough(tracer, rules, rivals, tuning), tuning.smoothing)
    if _is_fine(structure, tracer.modules, {"fine": fine, "direct": direct}):
        return _fine(tracer, rules, rivals, tuning)
    if _suits_direct(structure) if direct is None else direct:
        return _smoothed(_direct(tracer, rules, rivals, tuning), tuning.smoothing)
    result = tracer.run_cut(tempered(rows, tuning.temperature), structure.last_share(WINDOW), rules)
    maps = result.linear_maps(
        tracer.scores(result.logits, rivals), lambda g: evidence(result, g, rows, tuning.centring)
    )
    return _smoothed(maps, tuning.smoothing)


def _cost(settings: Mapping[str, Any]) -> Cost:
    return Cost(4) if settings["thorough"] else Cost(4 if settings["fine"] else 1, linear=True)


METHOD = Method(
    "bicam+",
    bicam_plus,
    signed=True,
    version=3,
    cost_of=_cost,
    maps_pixels=_is_fine,
    checks={
        **dict.fromkeys(("thorough", "fine", "direct", "balanced"), check_switch),
        **dict.fromkeys(("rivals", "centring", "smoothing"), check_share),
        "temperature": check_positive,
    },
)
