"""Where a model's gradient stops although its output depends on what comes before."""

from typing import Any, final

import numpy as np
import torch
from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.models import Model
from bicam.tracing.places.origins import is_placed
from bicam.tracing.rules.unblocking import TO_NUMPY

_QUANTISED = "is quantised"


@final
class Gaps:
    """After the first site, a result with no gradient is made NaN, to see whether it matters."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.first: str | None = None
        """The error to raise if it does."""

    def checked(self, function: Any, result: Any, module: nn.Module, after_a_site: bool) -> Any:
        """The result of an operation in `module` whose first operand was in the graph."""
        name = getattr(function, "__name__", "")
        if function in TO_NUMPY and result.dtype.kind == "f" and after_a_site:
            self.first = self.first or self._message(module, "goes through NumPy")
            return np.full_like(result, np.nan)
        if not isinstance(result, Tensor) or name.endswith("_like") or name.startswith("new"):
            return result
        if after_a_site and (result.is_quantized or result.dtype in (torch.int8, torch.uint8)):
            raise BicamError(self._message(module, _QUANTISED))
        node = result.grad_fn
        has_gradient = result.requires_grad and not (node and "NotImplemented" in node.name())
        if has_gradient or not result.is_floating_point():
            return result
        cause = _QUANTISED if "quant" in str(function) else f"calls {name}"
        if not after_a_site and cause != _QUANTISED:
            return rejoined(result.detach().clone(), ())
        self.first = self.first or self._message(module, cause)
        return result.detach() * torch.nan

    def _message(self, module: nn.Module, cause: str) -> str:
        return (
            f"{name_of(self.model, module)} {cause} and passes no gradient, so a map would miss "
            "what flows through it: explain the model in floating point, in torch alone"
        )


def rejoined(result: Any, args: Any) -> Any:
    """No map flows through what precedes all attention, so the graph may start anew there."""
    if not isinstance(result, Tensor) or not is_placed(result):
        return result
    is_own = result._base is None and not any(result is arg for arg in args)
    if is_own and result.is_floating_point() and not result.requires_grad:
        return result.detach().requires_grad_().clone()
    return result


def name_of(model: Model, module: nn.Module) -> str:
    name = next((name for name, each in model.module.named_modules() if each is module), "")
    return f"the layer {name} of {model.name}" if name else f"the forward of {model.name}"
