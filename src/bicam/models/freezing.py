"""Putting a user's module in the state that explaining needs, and leaving no trace of it."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from bicam.errors import BicamError
from bicam.models.registry import wrapped_attribute

# Flags and forwards are shared between threads, and two models may share a backbone.
_lock = threading.RLock()


@contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute, and leave no trace of it afterwards."""
    attributes = vars(owner)
    had, old = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had:
            attributes[name] = old
        else:
            del attributes[name]


def _set_learning(weights: list[nn.Parameter], learning: bool) -> None:
    for weight in weights:
        weight.requires_grad = learning


def check_in_memory(root: nn.Module, weights: Iterable[nn.Parameter]) -> None:
    if any(weight.is_meta for weight in weights):
        raise BicamError(
            f"some weights of {type(root).__name__} are not in memory, as when a device_map "
            "offloads them, and a backward pass needs them: load the model without offloading, "
            "in bfloat16 if it does not fit"
        )


@contextmanager
def frozen(root: nn.Module) -> Iterator[list[nn.Module]]:
    """Eval mode, eager and no weight gradients, all undone on exit. Yields the modules."""
    with _lock, ExitStack() as undo, torch.inference_mode(False):
        modules = list(root.modules())
        weights = [p for m in modules for p in m._parameters.values() if p is not None]
        check_in_memory(root, weights)
        if weights and weights[0].is_inference():  # Such tensors cannot enter a graph.
            for module in modules:
                for kind in ("_parameters", "_buffers"):
                    held = vars(module)[kind].items()
                    clones = {name: t if t is None else t.detach().clone() for name, t in held}
                    undo.enter_context(overriding(module, kind, clones))
            weights = []
        learning = [weight for weight in weights if weight.requires_grad]
        undo.callback(_set_learning, learning, True)
        _set_learning(learning, False)
        for module in modules:
            attributes = vars(module)
            for flag in ("training", "grad_checkpointing"):
                if attributes.get(flag):
                    undo.enter_context(overriding(module, flag, False))
            if module._modules and (inner := wrapped_attribute(module)):
                undo.enter_context(overriding(module, "forward", getattr(module, inner)))
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield modules
