"""Telling whether a stored result came from this model."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bicam.batching import in_batches
from bicam.errors import failing_as
from bicam.images import Inputs, Preprocess
from bicam.images.fingerprint import tensor_bytes
from bicam.models.model import Model
from bicam.models.readout import Readout

FIELDS = ("weights", "preprocess", "behaviour")
_PROBES = 2


class Identity(NamedTuple):
    fields: dict[str, Any]
    """The `FIELDS` as JSON values."""
    readout: Readout


def identify(model: Model, example: Inputs | None = None) -> Identity:
    """`example` gives the shapes of the model's input, by default a photo's."""
    example = example or Inputs(model.blank_input(any_shape=True)[None])
    others = {
        name: {"shape": list(value.shape[1:]), "dtype": str(value.dtype).removeprefix("torch.")}
        if isinstance(value, Tensor) and value.ndim
        else {"value": value.item() if isinstance(value, Tensor) else value}
        for name, value in example.extras.items()
    }
    behaviour, readout = _behaviour(model, example.pixels.shape[1:], others)
    preprocess = model.known_preprocess and model.known_preprocess.stored()
    fields = {"weights": weights_digest(model), "preprocess": preprocess, "behaviour": behaviour}
    return Identity(fields, readout)


def weights_digest(model: Model) -> str:
    digest = hashlib.sha256()
    for tensor in model.module.state_dict().values():
        if isinstance(tensor, Tensor):
            digest.update(tensor_bytes(tensor))
    return digest.hexdigest()


def same_model(stored: Mapping[str, Any], identity: Mapping[str, Any]) -> bool:
    """Whether both are known to describe one model. One with no behaviour never is."""
    return (
        "behaviour" in stored
        and stored["weights"] == identity["weights"]
        and _same_preprocess(stored["preprocess"], identity["preprocess"])
        and _same_behaviour(stored["behaviour"], identity["behaviour"])
    )


def mismatch(stored: Mapping[str, Any], model: Model) -> str | None:
    """In words, what the stored result had that `model` has not, as far as both say."""
    if stored["weights"] != weights_digest(model):
        return "another model, or other weights or dtype"
    steps = model.known_preprocess
    if stored["preprocess"] and steps and not steps.agrees_with(stored["preprocess"]):
        return "other preprocessing"
    if behaviour := stored.get("behaviour"):
        now, _ = _behaviour(model, behaviour["shape"], behaviour["inputs"])
        if not _same_behaviour(behaviour, now):
            return "another model, which has the same weights but gives other outputs"
    return None


def _same_preprocess(stored: dict[str, Any] | None, current: dict[str, Any] | None) -> bool:
    """Exactly, as reusing a row needs. Fields that were not stored take their defaults."""
    if stored and "pipeline" not in stored:
        stored = Preprocess.from_stored(stored).stored()
    return stored == current


def _behaviour(
    model: Model, shape: Sequence[int], others: Mapping[str, Any]
) -> tuple[dict[str, Any], Readout]:
    """Outputs on fixed inputs. Their rounding varies with the machine, so they are not hashed.

    The `others` of the model's inputs are filled with ones, which suit a table, ids and a mask.
    """
    extras = {
        name: form["value"]
        if "value" in form
        else torch.ones(_PROBES, *form["shape"], dtype=getattr(torch, form["dtype"]))
        for name, form in others.items()
    }
    inputs = Inputs(_probes(shape), extras)
    with failing_as(f"{model.name} failed on an input of shape {list(shape)}"):
        readings = list(
            in_batches(lambda some: model.infer(inputs[some]), range(_PROBES), lambda _: _PROBES)
        )
    outputs = torch.cat([reading.columns for reading in readings]).cpu().nan_to_num()
    # A GPU rounds float32 convolutions to ten bits by default.
    least = 1e-4 if model.device.type == "cpu" else 3e-3
    behaviour = {
        "shape": list(shape),
        "inputs": dict(others),
        "outputs": [float(f"{value:.6g}") for value in outputs.flatten().tolist()],
        "tolerance": max(least, 8 * torch.finfo(model.dtype).eps),
    }
    return behaviour, readings[0].readout


def _probes(shape: Sequence[int]) -> Tensor:
    """Two inputs of coloured blocks under noise, one faint and one as strong as a photo gets."""
    random = np.random.RandomState(0)  # NumPy promises never to change this generator's numbers.
    blocks = torch.from_numpy(random.uniform(-2, 2, (_PROBES, shape[0], 5, 5)))
    inputs = torch.nn.functional.interpolate(blocks, tuple(shape[1:]))
    inputs += torch.from_numpy(random.uniform(-0.6, 0.6, inputs.shape))
    inputs[0] /= 3
    return inputs.float()


def _same_behaviour(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    a, b = np.array(first["outputs"]), np.array(second["outputs"])
    tolerance = max(first["tolerance"], second["tolerance"])
    return a.shape == b.shape and np.abs(a - b).max() <= tolerance * np.abs(a).max()
