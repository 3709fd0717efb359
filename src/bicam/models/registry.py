"""The adapters, and finding the one for a model or a block."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.models.adapter import Adapter, lineage
from bicam.models.timm_adapter import Timm
from bicam.models.torchvision_adapter import Torchvision
from bicam.models.transformers_adapter import Transformers

ADAPTERS: dict[str, Adapter] = {a.name: a for a in (Timm(), Transformers(), Torchvision())}

_WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
}


_BLOCKS = {
    name: adapter for adapter in ADAPTERS.values() for name in adapter.blocks | adapter.pools
}


@cache
def _first_match(names: frozenset[str]) -> tuple[Adapter | None, str | None]:
    adapter = next((_BLOCKS[name] for name in names if name in _BLOCKS), None)
    return adapter, next((_WRAPPERS[name] for name in names if name in _WRAPPERS), None)


def block_adapter(module: nn.Module) -> Adapter | None:
    return _first_match(lineage(module))[0]


def wrapped_attribute(module: nn.Module) -> str | None:
    """Where a wrapper that changes only how a module is run keeps that module."""
    return _first_match(lineage(module))[1]


def unwrap(module: nn.Module) -> nn.Module:
    while name := wrapped_attribute(module):
        module = getattr(module, name)
    return module


def library_model(module: nn.Module) -> tuple[Adapter, nn.Module] | None:
    """The library's model that `module` is, under any PEFT wrapper; None for a user's own."""
    if "peft.peft_model.PeftModel" in lineage(module):
        module = module.get_base_model()  # type: ignore[operator]
    return next(((a, module) for a in ADAPTERS.values() if a.owns(module)), None)


def merged_linear(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """A linear layer with a PEFT adapter, as one product with its effective weight."""
    if not isinstance(base := getattr(module, "base_layer", None), nn.Linear):
        return None
    basis = F.pad(torch.eye(base.in_features), (0, 0, 1, 0)).to(base.weight)
    outputs = module(basis)
    weight, bias = (outputs[1:] - outputs[0]).T, outputs[0]
    return lambda x: F.linear(x, weight, bias)


def logits_of(module: nn.Module, inputs: Tensor) -> Any:
    """Call a model as its library expects, and take the logits out of what it returns."""
    library = library_model(module)
    output = module(inputs, **(library[0].keywords(library[1], inputs) if library else {}))
    if isinstance(output, Mapping):
        return output.get("logits", output)
    if hasattr(output, "logits") or not isinstance(output, tuple | list):
        return getattr(output, "logits", output)
    tables = [entry for entry in output if isinstance(entry, Tensor) and entry.ndim == 2]
    if len(tables) > 1:
        raise BicamError(
            f"{type(module).__name__} returns several tensors that could be the logits: "
            "wrap it in a module that returns the logits alone"
        )
    return (tables or output)[0]
