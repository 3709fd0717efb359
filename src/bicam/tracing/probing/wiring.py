"""From a survey's graph to the `Structure`: which site feeds which, and what the head reads."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bicam.images import Inputs
from bicam.models import Reading
from bicam.tracing import graphs
from bicam.tracing.probing.fast_check import with_fast_path
from bicam.tracing.probing.noted import Call
from bicam.tracing.probing.refusals import check_one_view
from bicam.tracing.probing.survey import Survey
from bicam.tracing.rules.sparse import SkippingEmptyRows
from bicam.tracing.structure import Pooling, Site, Structure

_log = logging.getLogger("bicam")
_MOST_ROWS = 32


def structure_from(survey: Survey, inputs: Inputs, reading: Reading) -> Structure:
    model = survey.model
    seed, gradients, read = _backward(survey.placed, reading.columns)
    sites = _sites(survey.placed, read)
    check_one_view(model, sites)
    site_of = {id(call): site for call, site in zip(survey.placed, sites, strict=True)}
    pools = all(site.is_pool for site in sites if site.is_read)
    rows = None if pools else _token_rows(sites, read)
    numbers = [number for number, call in enumerate(survey.calls) if call.keys]
    structure = Structure(
        calls=tuple(site_of.get(id(call)) for call in survey.calls),
        readout=reading.readout,
        unsquashed=reading.unsquashed,
        pooling=Pooling.ATTENTION if pools else _pooling(sites, rows, read[-1]),
        rows=rows,
        in_place=survey.in_place,
        convolutions=any(numbers[0] < calls <= numbers[-1] for calls in survey.convolutions),
    )
    expected = {site: g for site, g in zip(sites, gradients, strict=True) if site.is_read}
    if not pools and (rows is None or rows.stop - rows.start > _MOST_ROWS):
        _log.info("%s takes the general path: its head reads patches", model.name)
        return structure
    return with_fast_path(model, structure, inputs[:1], reading.columns[:1], seed, expected)


class _Backward(NamedTuple):
    seed: Tensor
    """A random gradient for the first image's output."""
    gradients: Sequence[Tensor]
    """At each call, for that seed."""
    read: list[Tensor | None]
    """Which of each call's queries the output depends on; None for none."""


def _backward(calls: list[Call], output: Tensor) -> _Backward:
    """The first image gets real gradients, and its copy NaN, if need be in a second pass.

    NaN survives a product with zero, so it shows what is wired up whatever the weights are.
    """
    leaves = [call.leaf for call in calls]
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    seed[1:] = torch.nan
    back = partial(torch.autograd.grad, output, leaves, retain_graph=True, allow_unused=True)
    with SkippingEmptyRows():
        gradients = back(seed)
        with_nan = gradients if len(output) > 1 else back(seed * torch.nan)
    return _Backward(seed[:1], gradients, [_queries_with_nan(each) for each in with_nan])


def _queries_with_nan(gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    found = gradient.isnan().any(-1).reshape(-1, gradient.shape[-2]).any(0)
    return found.cpu() if found.any() else None


def _sites(calls: list[Call], read: list[Tensor | None]) -> list[Site]:
    number_of = {id(call.leaf): number for number, call in enumerate(calls)}
    parents = []
    for call in calls:
        leaves = map(id, graphs.leaves(graphs.walk(call.source)))
        parents.append([number_of[leaf] for leaf in leaves if leaf in number_of])
    before, after = [0] * len(calls), [0] * len(calls)
    for number, earlier in enumerate(parents):
        before[number] = max((before[parent] + 1 for parent in earlier), default=0)
    for number in reversed(range(len(calls))):
        for parent in parents[number]:
            after[parent] = max(after[parent], after[number] + 1)
    sites = []
    for number, call in enumerate(calls):
        assert call.keys is not None
        keys, heads = call.keys.without_heads(call.shape[1])
        site = Site(
            keys=keys,
            outer=call.keys.outer,
            heads=heads,
            shape=call.shape,
            is_softmax=call.is_softmax,
            before=before[number],
            after=after[number],
            is_read=read[number] is not None,
            block=call.block,
        )
        sites.append(site)
    return sites


def _token_rows(sites: list[Site], read: list[Tensor | None]) -> slice | None:
    """The range of the queries that are read, if none of them is a patch."""
    rows: list[int] = []
    for site, mask in zip(sites, read, strict=True):
        if mask is not None:
            rows += (own := mask.nonzero()[:, 0].tolist())
            is_patch = site.keys.placed.view(-1, site.shape[1]).any(0)
            if any(row >= len(is_patch) or is_patch[row] for row in own):
                return None
    return slice(min(rows), max(rows) + 1)


def _pooling(sites: list[Site], rows: slice | None, read_last: Tensor | None) -> Pooling:
    for number, site in enumerate(sites):
        is_plain = site.windows == 1 and site.is_softmax and site.shape[0] == site.shape[1]
        if not is_plain or site.before != number or not site.keys.same_as(sites[0].keys):
            return Pooling.MIXED
    if rows:
        return Pooling.TOKEN
    reads_token = read_last is not None and (read_last & ~sites[-1].keys.placed).any()
    return Pooling.TOKEN_AND_PATCHES if reads_token else Pooling.PATCHES
