"""Special passes: to skip the blocks, note linear layers and norms, hide patches, or attack."""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bicam.errors import BicamError
from bicam.tracing.attention import Attention
from bicam.tracing.passes import Flow, Pass, Plan, recorded
from bicam.tracing.watcher import Call, Compute, Watcher


@final
class Bypass(Pass):
    """Every block gives the same `tokens`, so only what follows the blocks does any work."""

    def __init__(self, tokens: Tensor) -> None:
        super().__init__(Plan(flow=Flow.FULL))
        self.tokens = tokens

    def run_block(self, call: Call) -> Any:
        return self.tokens


class Step(NamedTuple):
    """A linear layer or a LayerNorm in the graph. Between blocks it counts to the next one."""

    layer: int
    linear: bool
    in_windows: bool
    input: Tensor
    output: Tensor
    bias: Tensor | None


@final
class Steps(Pass):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.steps: list[Step] = []
        self._blocks = 0
        self._in_attention = False

    def run_block(self, call: Call) -> Any:
        self._in_attention = True
        output = super().run_block(call)
        self._blocks = len(self.layers)
        return output

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().operate(function, *args, **kwargs)
        if function in (F.linear, F.layer_norm) and output.requires_grad:
            linear, position = (True, 2) if function is F.linear else (False, 3)
            if not linear and len(self.layers) > self._blocks:
                self._in_attention = False  # The first norm after attention ends that branch.
            windowed = linear and self._in_attention and self.call is not None
            bias = args[position] if len(args) > position else kwargs.get("bias")
            self.steps.append(Step(self._blocks, linear, windowed, args[0], output, bias))
        return output

    def paint(self, step: Step, values: Tensor) -> Tensor | None:
        """A step's values per token on the first layer's grid; None for a step of the head."""
        place = self.layers[min(step.layer, len(self.layers) - 1)].place
        if step.in_windows and place.windows:
            painted = place.paint(values)
        elif values.ndim > 1 and values[0].numel() == place.prefix + place.grid[0] * place.grid[1]:
            painted = place.paint_tokens(values.flatten(1))
        else:
            return None
        return place.refine(painted, self.layers[0].place)


@final
class Hiding(Watcher):
    """No token attends to the patches that are not `shown`, `[images, patches]`."""

    def __init__(self, shown: Tensor) -> None:
        super().__init__()
        self.shown = shown

    def run_block(self, call: Call) -> Any:
        return self.run_once(call, call.args[0])

    def attend(self, attention: Attention, compute: Compute) -> Tensor:
        if not (prefix := attention.place.prefix):
            raise BicamError("hiding patches from attention needs a model with a class token")
        shown = F.pad(self.shown, (prefix, 0), value=True)[:, None, None]
        mask = torch.where(shown, 0.0, -torch.inf).to(attention.value.dtype)
        if attention.known_scores is not None:
            return (attention.known_scores + mask).softmax(-1) @ attention.value
        assert attention.query is not None
        assert attention.key is not None
        mask = mask if attention.bias is None else mask + attention.bias
        return F.scaled_dot_product_attention(
            attention.query, attention.key, attention.value, mask, scale=attention.scale
        )


class _Recording(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return recorded(func, *args, **(kwargs or {}))


def differentiable(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`forward` with a gradient to its input, even if it runs its backbone under `no_grad`."""
    blocked = False

    def call(inputs: Tensor) -> Tensor:
        nonlocal blocked
        if not blocked and (output := forward(inputs)).requires_grad:
            return output
        blocked = True
        with _Recording():
            return forward(inputs)

    return call
