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


@cache
def block_adapter(kind: type) -> Adapter | None:
    return next((a for a in ADAPTERS.values() if lineage(kind) & (a.blocks | a.pools)), None)


@cache
def wrapped_attribute(kind: type) -> str | None:
    """Where a wrapper that changes only how a module is run keeps that module."""
    return next((name for wrapper, name in _WRAPPERS.items() if wrapper in lineage(kind)), None)


def unwrap(module: nn.Module) -> nn.Module:
    while name := wrapped_attribute(type(module)):
        module = getattr(module, name)
    return module


def library_model(module: nn.Module) -> tuple[Adapter, nn.Module] | None:
    """The library's model that `module` is, under any PEFT wrapper; None for a user's own."""
    if "peft.peft_model.PeftModel" in lineage(type(module)):
        module = module.get_base_model()  # type: ignore[operator]
    return next(((a, module) for a in ADAPTERS.values() if a.owns(module)), None)


def logits_of(module: nn.Module, inputs: Tensor) -> Any:
    """Call a model as its library expects, and take the logits out of what it returns."""
    library = library_model(module)
    output = module(inputs, **(library[0].keywords(library[1], inputs) if library else {}))
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
