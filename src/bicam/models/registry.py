"""The adapters, and finding the one for a model."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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


class Library(NamedTuple):
    """A library's model, with its adapter."""

    adapter: Adapter
    model: nn.Module

    @property
    def heads(self) -> list[nn.Linear]:
        return self.adapter.heads(self.model)


@cache
def _wrapper_among(names: frozenset[str]) -> str | None:
    return next((_WRAPPERS[name] for name in names if name in _WRAPPERS), None)


def wrapped_attribute(module: nn.Module) -> str | None:
    """Where a wrapper that changes only how a module is run keeps that module."""
    return _wrapper_among(lineage(module))


def unwrap(module: nn.Module) -> nn.Module:
    while name := wrapped_attribute(module):
        module = getattr(module, name)
    return module


def library_model(module: nn.Module) -> Library | None:
    """The library's model that `module` is, under any PEFT wrapper; None for a user's own."""
    if "peft.peft_model.PeftModel" in lineage(module):
        module = module.get_base_model()  # type: ignore[operator]
    return next((Library(a, module) for a in ADAPTERS.values() if a.owns(module)), None)


def merged_linear(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """A linear layer with a PEFT adapter, as one product with its effective weight."""
    if not isinstance(base := getattr(module, "base_layer", None), nn.Linear):
        return None
    basis = F.pad(torch.eye(base.in_features), (0, 0, 1, 0)).to(base.weight)
    outputs = module(basis)
    weight, bias = (outputs[1:] - outputs[0]).T, outputs[0]
    return lambda x: F.linear(x, weight, bias)


def call(module: nn.Module, pixels: Tensor, /, **extras: Any) -> Any:
    """Call a model as its library expects."""
    if library := library_model(module):
        return library.adapter.call(module, library.model, pixels, **extras)
    return module(pixels, **extras)
