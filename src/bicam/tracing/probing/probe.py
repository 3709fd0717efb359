"""Finding a model's `Structure`, once per shape of input, and remembering it while it holds."""

import logging
import pickle
import random
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from bicam.errors import BicamError, MixedBatchError, failing_as, is_out_of_memory
from bicam.images import Inputs
from bicam.models import Model, Reading
from bicam.tracing.probing.cache import ProbeCache
from bicam.tracing.probing.refusals import check_survey, is_for_video
from bicam.tracing.probing.survey import IRREGULAR, Enough, Layout, Survey
from bicam.tracing.probing.wiring import structure_from
from bicam.tracing.structure import Structure

_log = logging.getLogger("bicam")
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
_caches: WeakKeyDictionary[nn.Module, ProbeCache[_Probed]] = WeakKeyDictionary()


def structure_of(
    model: Model, modules: list[nn.Module], inputs: Inputs, again: bool = False
) -> Structure:
    """The structure for these inputs. `modules` comes from `model.frozen()`.

    With `again`, what is remembered of the model is dropped first.
    """
    if again or model.module not in _caches:
        _caches[model.module] = ProbeCache()
    _caches[model.module].forget_if_changed(modules)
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
    cache = _caches[model.module]
    key = inputs.kind, model.output, model.stated_task, model.labels, model.prompts, layout
    alone = key, "for one image only"

    def probed(key: Hashable, images: list[int]) -> _Probed:
        with_noise = layout is None
        return cache.get(key, modules, lambda: _probe(model, modules, inputs[images], with_noise))

    if len(inputs) == 1 and alone in cache:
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
    structure = structure_from(survey, inputs, reading)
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
        if survey.gaps.first:  # A later layer could not take the NaN that marks the gap.
            raise BicamError(survey.gaps.first) from error.__cause__
        hint = " (give its other arguments as inputs=)" if "required" in str(error) else ""
        raise _Failed(f"{error}{hint}") from error.__cause__
