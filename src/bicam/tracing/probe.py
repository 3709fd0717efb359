"""Finding a model's `Structure`, once per shape of input, and remembering it while it holds."""

import logging
import pickle
import random
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from bicam.errors import BicamError, MixedBatchError, failing_as, is_out_of_memory
from bicam.images import Inputs
from bicam.models import Model, Reading
from bicam.tracing import graphs
from bicam.tracing.fast import FastPass
from bicam.tracing.memory import Memory
from bicam.tracing.passes import Flow, Plan
from bicam.tracing.refusals import check_survey, is_for_video
from bicam.tracing.rules import Rules
from bicam.tracing.structure import Changed, Pooling, Site, Structure
from bicam.tracing.survey import IRREGULAR, Call, Enough, Layout, Survey, no_gradient

_log = logging.getLogger("bicam")
_MOST_ROWS = 32
_DRAWS = 32
"""How often a model that draws random numbers is run up to its first attention."""
_ONE_AT_A_TIME = "explain with batch_size=1"


class _Probed(NamedTuple):
    structure: Structure | None
    """None if only real inputs can tell."""
    layout: Layout
    is_steered: bool
    """Whether Python code reads the inputs' values, and so may crop or flip by them."""


class _Failed(BicamError):
    """The model's own forward raised an error."""


class _Mixed(Exception):
    """A batch's keys form no grid, but one image's may, as in a loop over the images."""


_NOT_BY_NOISE = _Probed(None, (), True)
_memories: WeakKeyDictionary[nn.Module, Memory[_Probed]] = WeakKeyDictionary()


def structure_of(
    model: Model, modules: list[nn.Module], inputs: Inputs, again: bool = False
) -> Structure:
    """The structure for these inputs. `modules` comes from `model.frozen()`."""
    if again or model.module not in _memories:
        _memories[model.module] = Memory()
    _memories[model.module].forget_if_changed(modules)
    found = _remembered(model, modules, inputs, None)
    if found.is_steered:
        layout = _layout(model, modules, inputs, len(found.layout) or None)
        if layout != found.layout or not found.structure:
            found = _remembered(model, modules, inputs, layout)
        if any(own != first for own, first in zip(layout, found.layout, strict=False)):
            raise MixedBatchError(
                f"{model.name} crops or flips each image in its own way, so one batch's tokens "
                f"have no common places: {_ONE_AT_A_TIME}"
            )
    assert found.structure is not None
    if again and len(inputs) > 2:
        _check_batch_size(model, modules, inputs)
    return found.structure


def _remembered(
    model: Model, modules: list[nn.Module], inputs: Inputs, layout: Layout | None
) -> _Probed:
    """Probed with noise, or with the first image if that has a `layout` of its own."""
    memory = _memories[model.module]
    key = inputs.kind, model.output, model.stated_task, model.labels, model.prompts, layout
    alone = key, "for one image only"

    def probed(key: Hashable, images: list[int]) -> _Probed:
        with_noise = layout is None
        return memory.get(key, modules, lambda: _probe(model, modules, inputs[images], with_noise))

    if len(inputs) == 1 and alone in memory:
        return probed(alone, [0])
    try:  # Two images show which axis is the batch.
        return probed(key, [0, 0])
    except _Mixed:
        found = probed(alone, [0])
        if len(inputs) > 1:
            raise MixedBatchError(_by_batch_size(model)) from None
        return found
    except (_Failed, RuntimeError, MemoryError) as error:
        if not (isinstance(error, _Failed) or is_out_of_memory(error)):
            raise
        if len(inputs) > 1:
            raise
    return probed(alone, [0])


def _layout(model: Model, modules: list[nn.Module], inputs: Inputs, calls: int | None) -> Layout:
    """Where the keys of the first calls lie for these very inputs."""
    survey = Survey(model, modules, calls)
    with suppress(Enough):
        _run(survey, inputs)
    return tuple(survey.layout)


def _check_batch_size(model: Model, modules: list[nn.Module], inputs: Inputs) -> None:
    few, many = (_layout(model, modules, inputs[[0] * n], None) for n in (2, len(inputs)))
    if len(few) != len(many):
        raise MixedBatchError(_by_batch_size(model))


def _by_batch_size(model: Model) -> str:
    return f"{model.name} runs its attention on parts of a batch: {_ONE_AT_A_TIME}"


def _probe(model: Model, modules: list[nn.Module], inputs: Inputs, with_noise: bool) -> _Probed:
    if with_noise:
        generator = torch.Generator().manual_seed(0)
        inputs = inputs.showing(torch.rand(inputs.pixels.shape, generator=generator))
    inputs = inputs.to(model.device, model.dtype)
    survey, random_state = Survey(model, modules), _random_state()
    try:
        reading = _run(survey, inputs)
    except _Failed:
        if with_noise and survey.first_read == 0:
            return _NOT_BY_NOISE
        raise
    if with_noise and survey.first_read == 0 and survey.misplaced:
        return _NOT_BY_NOISE
    if survey.misplaced == IRREGULAR and len(inputs) > 1:
        raise _Mixed
    check_survey(survey, reading)
    structure = _structure(survey, inputs, reading)
    roots = [n for n, site in enumerate(structure.calls) if site and not site.before]
    layout = tuple(survey.layout[: roots[-1] + 1])
    if _random_state() != random_state and any(
        _layout(model, modules, inputs, len(layout)) != layout for _ in range(_DRAWS)
    ):
        raise BicamError(
            f"{model.name} crops or flips its input at random, also in eval mode, so its tokens "
            "have no fixed places: turn that augmentation off"
        )
    return _Probed(structure, layout, survey.first_read <= roots[-1])


def _random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))


def _structure(survey: Survey, inputs: Inputs, reading: Reading) -> Structure:
    model = survey.model
    seed, gradients, read = _backward(survey.placed, reading.columns)
    sites = _sites(survey.placed, read)
    _check_one_view(model, sites)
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
    return _with_fast_path(model, structure, inputs[:1], reading.columns[:1], seed, expected)


def _run(survey: Survey, inputs: Inputs) -> Reading:
    what = f"{survey.model.name} failed on an input of shape {list(inputs.pixels.shape[1:])}"
    if is_for_video(survey.modules):
        what = f"{survey.model.name} is for videos or volumes, and bicam explains 2D images; {what}"
    try:
        with failing_as(what):
            return survey.run(inputs)
    except BicamError as error:
        if error.__cause__ is None:
            raise
        if survey.gaps:  # A later layer could not take the NaN that marks the gap.
            raise BicamError(no_gradient(survey.model, *survey.gaps[0])) from error.__cause__
        hint = " (give its other arguments as inputs=)" * ("required" in str(error))
        raise _Failed(f"{error}{hint}") from error.__cause__


def _backward(
    calls: list[Call], output: Tensor
) -> tuple[Tensor, Sequence[Tensor], list[Tensor | None]]:
    """A seed for the first image, each call's gradient for it, and which queries are read.

    NaN survives a product with zero, so it shows what is wired up whatever the weights are.
    """
    leaves = [call.leaf for call in calls]
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    seed[1:] = torch.nan
    gradients = wired = torch.autograd.grad(output, leaves, seed, True, allow_unused=True)
    if len(output) == 1:
        wired = torch.autograd.grad(output, leaves, seed * torch.nan, allow_unused=True)
    read = [g if g is None else g.isnan().any(-1).reshape(-1, g.shape[-2]).any(0) for g in wired]
    return seed[:1], gradients, [r.cpu() if r is not None and r.any() else None for r in read]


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


def _check_one_view(model: Model, sites: list[Site]) -> None:
    """One map needs all sites to cover the same part of the image, give or take a cell."""
    for site in sites:
        for own, first in zip(site.grid, sites[0].grid, strict=True):
            slack = max(own.pitch, first.pitch)
            if max(abs(own.start - first.start), abs(own.end - first.end)) >= slack:
                raise BicamError(
                    f"{model.name} runs attention on different crops of the image, which one map "
                    "cannot show: explain one crop at a time"
                )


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


def _with_fast_path(
    model: Model,
    structure: Structure,
    inputs: Inputs,
    output: Tensor,
    seed: Tensor,
    expected: dict[Site, Tensor],
) -> Structure:
    """The fast path is taken if it gives the general path's output and gradients."""
    fast = FastPass(structure, Plan(flow=Flow.CUT, sites=expected, rules=Rules(lengths=False)))
    try:
        found = fast.run(lambda: model.read(inputs, structure.unsquashed).columns)
        leaves = [layer.output for layer in fast.layers]
        gradients = torch.autograd.grad(found, leaves, seed, materialize_grads=True)
    except (Changed, RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        _log.info("%s takes the general path: the fast one failed with %r", model.name, error)
        return structure
    pairs = [(found, output)]
    for (site, whole), gradient in zip(expected.items(), gradients, strict=True):
        pairs.append((gradient, site.grouped(whole)[: site.windows, :, fast.rows]))
    exact = leaves[0].dtype in (torch.float32, torch.float64)
    for got, wanted in pairs:
        if not (got - wanted).float().norm() <= (2e-3 if exact else 0.15) * wanted.float().norm():
            _log.info("%s takes the general path: the fast one gives other gradients", model.name)
            return structure
    return replace(structure, dead_ends=fast.dead_ends)
