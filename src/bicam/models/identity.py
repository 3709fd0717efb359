"""Telling whether a stored result came from this model."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bicam.errors import failing_as
from bicam.images import Preprocess
from bicam.models.model import Model

FIELDS = ("weights", "preprocess", "behaviour")
_PROBES = 2


def identify(model: Model, shape: Sequence[int] | None = None) -> dict[str, Any]:
    """The `FIELDS` as JSON values. `shape` is that of an input, by default a photo's."""
    behaviour = _behaviour(model, shape or model.blank_input(any_shape=True).shape)
    preprocess = model.preprocess and model.preprocess.stored()
    return {"weights": weights_digest(model), "preprocess": preprocess, "behaviour": behaviour}


def output_count(identity: Mapping[str, Any]) -> int:
    return len(identity["behaviour"]["outputs"]) // _PROBES


def weights_digest(model: Model) -> str:
    digest = hashlib.sha256()
    for tensor in model.module.state_dict().values():
        if isinstance(tensor, Tensor):
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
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
    steps = model.preprocess
    if (
        stored["preprocess"]
        and steps
        and not _same_preprocess(stored["preprocess"], steps.stored())
    ):
        return "other preprocessing"
    behaviour = stored.get("behaviour")
    if behaviour and not _same_behaviour(behaviour, _behaviour(model, behaviour["shape"])):
        return "another model, which has the same weights but gives other outputs"
    return None


def _same_preprocess(stored: dict[str, Any], current: dict[str, Any]) -> bool:
    return Preprocess.from_stored(stored).stored() == current


def _behaviour(model: Model, shape: Sequence[int]) -> dict[str, Any]:
    """Outputs on fixed inputs. Their rounding varies with the machine, so they are not hashed."""
    with failing_as(f"{model.name} fails on an input of shape {list(shape)}"):
        outputs = model.predict(_probes(shape)).cpu().nan_to_num()
    # A GPU rounds float32 convolutions to ten bits by default.
    least = 1e-4 if model.device.type == "cpu" else 3e-3
    return {
        "shape": list(shape),
        "outputs": [float(f"{value:.6g}") for value in outputs.flatten().tolist()],
        "tolerance": max(least, 8 * torch.finfo(model.dtype).eps),
    }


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
