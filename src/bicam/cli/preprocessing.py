"""Applying --size, --mean and the like to a loaded model."""

from dataclasses import replace
from typing import Any

import torch

from bicam.errors import BicamError, failing_as, noting
from bicam.images import Preprocess
from bicam.models import Model
from bicam.models.embedding import embed

_NEEDED = ("size", "mean", "std")


def with_changed_preprocess(model: Model, changes: dict[str, Any]) -> Model:
    """`changes` are fields of a `Preprocess`. One mean or std is for each of the channels."""
    own = _own_preprocess(model, changes)
    lone = [name for name in ("mean", "std") if isinstance(changes.get(name), float)]

    def with_channels(count: int) -> Model:
        fields: dict[str, Any] = changes | {name: (changes[name],) * count for name in lone}
        return replace(model, preprocess=replace(own, **fields) if own else Preprocess(**fields))

    if len(lone) == 2:
        colour, grey = with_channels(3), with_channels(1)
        return grey if not _runs(colour) and _runs(grey) else colour
    other = "std" if "mean" in lone else "mean"
    return with_channels(len(changes.get(other) or getattr(own, other)))


def _own_preprocess(model: Model, changes: dict[str, Any]) -> Preprocess | None:
    """What the changes are made to. None where the model has none, and they are enough."""
    missing = [f"--{name}" for name in _NEEDED if name not in changes]
    if model.preprocess is None and not missing:
        return None
    try:
        steps = model.require_preprocess()
    except BicamError as error:
        if model.processor or not changes:
            raise
        raise BicamError(
            f"{model.name} brings no preprocessing to change: give {' and '.join(missing)} too"
        ) from error
    if steps.pipeline and steps.pipeline.converts and changes.keys() - {"value_range"}:
        return replace(steps, pipeline=None)  # Its fields do the same, and can be changed.
    return steps


def _runs(model: Model) -> bool:
    """Whether the module takes what its preprocessing gives. The command reports why not."""
    blank = model.place(model.blank_input(any_shape=True)[None])
    with noting([]), failing_as("the trial failed"), model.frozen(), torch.no_grad():
        embed(model.module, blank)  # A backbone with no head can do this too.
        return True
    return False
