"""torch's functions as a mode sees them: one operation has many spellings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Rule = Callable[..., Any]
"""`rule(function, *args, **kwargs)` stands in for a call that has an operand in the graph."""


class KernelMode(TorchDispatchMode):
    """A mode that sees each kernel, below torch's functions."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Passes are never compiled, and torch's guard against that takes seconds to import."""
        return False


def every_spelling(*names: str) -> list[Any]:
    """These operations as torch's functions, as functionals and as tensor methods."""
    owners = (torch, F, Tensor)
    return [getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)]


def getter(name: str) -> Any:
    """The function that a mode sees when this attribute of a tensor is read."""
    return getattr(Tensor, name).__get__


_UNARY = (
    *("softmax", "exp", "layer_norm", "rms_norm", "gelu", "relu", "sigmoid", "tanh", "erf", "neg"),
    *("round", "floor", "ceil", "trunc", "detach", "pow"),
)
_BINARY = ("matmul", "add", "sub", "mul", "multiply", "div", "divide", "true_divide")
_OPERANDS = {
    **dict.fromkeys(every_spelling(*_UNARY), ("input",)),
    **dict.fromkeys(every_spelling(*_BINARY, *(f"{n}_" for n in _BINARY)), ("input", "other")),
    **dict.fromkeys(every_spelling("bmm"), ("input", "mat2")),
    **dict.fromkeys(every_spelling("cosine_similarity"), ("x1", "x2")),
    F.linear: ("input", "weight"),
}


def by_position(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same call with no operand given by name, since rules find operands by position."""
    for name in _OPERANDS.get(function, ())[len(args) :]:
        if name in kwargs:
            kwargs = dict(kwargs)
            args = (*args, kwargs.pop(name))
    return args, kwargs


def for_all(rule: Rule, *names: str) -> dict[Any, Rule]:
    """The rule for each spelling of these operations, also for those that work in place."""
    table = dict.fromkeys(every_spelling(*names), rule)
    for name in names:
        for function in every_spelling(f"{name}_", f"__i{name.strip('_')}__"):
            table[function] = partial(_by_underscore, rule, getattr(Tensor, name))
    return table


def _by_underscore(rule: Rule, plain: Any, _: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return in_place(rule, plain, *args, **kwargs)


def in_place(rule: Rule, function: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Write the rule's result into `x`. The rule gets a copy, which it may keep."""
    return x.copy_(rule(function, x.clone(), *args, **kwargs))


def has_graph(x: Any) -> bool:
    return getattr(x, "requires_grad", False)


def both_in_graph(a: Any, b: Any) -> bool:
    return has_graph(a) and has_graph(b)


def in_graph(args: tuple[Any, ...]) -> bool:
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args[:2])


def first_tensor(values: Any) -> Tensor | None:
    values = values if isinstance(values, tuple | list) else [values]
    return next((value for value in values if isinstance(value, Tensor)), None)
