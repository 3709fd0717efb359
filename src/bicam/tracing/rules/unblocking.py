"""Building a graph through a model that does its best not to have one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bicam.tracing.functions import every_spelling, for_all, getter
from bicam.tracing.rules.overrides import linearised


def _copied(saved: Tensor) -> Tensor:
    return saved.detach().clone() if saved.requires_grad else saved


@contextmanager
def recording() -> Iterator[None]:
    """Build a graph, even under the model's own `no_grad`, `inference_mode` or `checkpoint`.

    The graph keeps copies, so a model that was written for inference may also work in place.
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(_copied, lambda saved: saved),
    ):
        yield


def is_recording() -> bool:
    """Whether a graph is being built already, so that the slow `recording` is not needed."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    is_checkpointing = hooks is not None and hooks[0] is not _copied
    return torch.is_grad_enabled() and not (is_checkpointing or torch.is_inference_mode_enabled())


def switches_grad(function: Any) -> bool:
    """The call behind `no_grad`, which `recording` would undo on leaving."""
    return function is torch._C._set_grad_enabled


def _not_detached(function: Any, x: Tensor) -> Tensor:
    """`g(x) = g(x.detach())`"""
    return x


def _to_numpy(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(x.detach(), *args, **kwargs)


def _straight_through(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`g(x) = g(round(x))`: simulated quantisation is taken for the identity that it imitates."""
    return linearised(x, function(x.detach(), *args, **kwargs), lambda gradient: gradient)


def _batch_norm(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For one image, torch's backward pass misreads a gradient that has its channels last."""
    output = function(x, *args, **kwargs)
    if len(x) == 1 and output.requires_grad:
        output.register_hook(lambda g: g if g is None else g.contiguous())
    return output


TO_NUMPY = every_spelling("numpy", "__array__")
UNBLOCKING = {
    **for_all(_not_detached, "detach"),
    getter("data"): _not_detached,
    **dict.fromkeys(TO_NUMPY, _to_numpy),
    **for_all(_straight_through, "round", "floor", "ceil", "trunc"),
    **dict.fromkeys(every_spelling("batch_norm"), _batch_norm),
}
"""Rules for what stops or spoils a gradient although the output depends on it."""


def with_normal_tensors(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A table that the model cached under `inference_mode` enters a graph only as a copy."""
    try:
        return function(*args, **kwargs)
    except RuntimeError:
        if not any(isinstance(arg, Tensor) and arg.is_inference() for arg in args):
            raise
    copies = (arg.clone() if isinstance(arg, Tensor) else arg for arg in args)
    return function(*copies, **kwargs)


class _Recorder(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if switches_grad(func):
            return func(*args)
        with recording():
            if (rule := UNBLOCKING.get(func)) and args[0].requires_grad:
                return rule(func, *args, **(kwargs or {}))
            return with_normal_tensors(func, *args, **(kwargs or {}))


def differentiable(forward: Callable[[Any], Tensor], module: nn.Module) -> Callable[[Any], Tensor]:
    """`forward` with a gradient to its input, even if it runs its backbone under `no_grad`."""
    blocked = any(hasattr(each, "running_mean") for each in module.modules())  # See _batch_norm.

    def call(inputs: Any) -> Tensor:
        nonlocal blocked
        if not blocked and (output := forward(inputs)).requires_grad:
            return output
        blocked = True
        with _Recorder():
            return forward(inputs)

    return call
