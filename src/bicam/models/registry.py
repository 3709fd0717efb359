"""The adapters, and finding the one for a model or a block."""

from collections.abc import Mapping
from functools import cache
from typing import Any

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


def logits_of(module: nn.Module, inputs: Tensor) -> Any:
    """Call a model as its library expects, and take the logits out of what it returns."""
    library = library_model(module)
    output = module(inputs, **(library[0].keywords(library[1], inputs) if library else {}))
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
