"""A function mode that finds the blocks, the patch grid and each attention call of a pass."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bicam.errors import BicamError
from bicam.models.adapter import Adapter
from bicam.models.model import overriding
from bicam.models.registry import block_adapter
from bicam.tracing.attention import Attention
from bicam.tracing.places import Place
from bicam.tracing.rules import named

_MAX_PREFIX = 32
_TWICE = (
    "the model runs a backbone more than once per image (flip averaging or an ensemble?), so one "
    "map would mix the passes: explain the single-pass model"
)
Compute = Callable[[bool], Tensor]
"""Runs the model's own attention kernel, with the weights held constant if asked."""


class Enough(Exception):
    """Leaves a block, or a pass, of which the rest is not needed."""


class Call(NamedTuple):
    """A block being called."""

    number: int
    block: nn.Module
    adapter: Adapter
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, tokens: Tensor, **changes: Any) -> Any:
        return self.forward(tokens, *self.args[1:], **(self.kwargs | changes))


def tokens_of(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def with_tokens(output: Any, tokens: Tensor) -> Any:
    return (tokens, *output[1:]) if isinstance(output, tuple) else tokens


class Watcher(TorchFunctionMode, ABC):
    """Turns fused, explicit and `nn.MultiheadAttention` attention into one call of `attend`."""

    def __init__(self) -> None:
        super().__init__()
        self.call: Call | None = None
        self.places: list[Place] = []
        self.patch_span = (0.0, 0.0)
        """One patch's share of the input's height and width."""
        self.watched: set[Any] = set()
        self._ran: set[nn.Module] = set()
        self._grid: tuple[int, int] | None = None
        self._attended = 0
        self._softmax: tuple[Tensor, Tensor] | None = None
        self._thread = threading.get_ident()

    @property
    def has_begun(self) -> bool:
        """Whether any block has been called."""
        return bool(self._ran)

    @abstractmethod
    def run_block(self, call: Call) -> Any: ...

    @abstractmethod
    def attend(self, attention: Attention, compute: Compute) -> Tensor: ...

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Any other torch function outside the blocks, and the `watched` ones inside."""
        return function(*args, **kwargs)

    def watch(
        self, modules: list[nn.Module], forward: Callable[[Tensor], Any], inputs: Tensor
    ) -> Any:
        self._inputs = inputs.shape
        with ExitStack() as undo:
            for module in modules:
                if module._modules and (adapter := block_adapter(module)):
                    enter = partial(self._enter, module, adapter, module.forward)
                    undo.enter_context(overriding(module, "forward", enter))
            with self:
                return forward(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if route := (_INSIDE if self.call else _OUTSIDE).get(func):
            return route(self, func, *args, **(kwargs or {}))
        if self.call and func not in self.watched:
            return func(*args, **(kwargs or {}))
        return self.operate(func, *args, **(kwargs or {}))

    def _enter(
        self, block: nn.Module, adapter: Adapter, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        args = args or (kwargs.pop(next(iter(kwargs))),)
        if block in self._ran or len(args[0]) != self._inputs[0]:
            raise BicamError(_TWICE)
        self.call = Call(len(self._ran), block, adapter, forward, args, kwargs)
        self._ran.add(block)
        try:
            return self.run_block(self.call)
        finally:
            self.call = self._softmax = None

    def run_once(self, call: Call, tokens: Tensor, **changes: Any) -> Any:
        """Run a block, which must attend exactly once."""
        self._attended = 0
        output = call.run(tokens, **changes)
        if self._attended != 1:
            raise self._not_understood(f"{self._attended} plain softmax attentions in one block")
        return output

    def _not_understood(self, cause: str) -> BicamError:
        assert self.call is not None
        return BicamError(
            f"the attention in {type(self.call.block).__name__} is not understood: {cause}"
        )

    def _place(self, value: Tensor) -> Place:
        call = self.call
        assert call is not None
        self._attended += 1
        if len(self.places) > call.number:
            return self.places[call.number]
        if value.ndim != 4 or self._grid is None:
            raise self._not_understood("it has no head axis, or no patch convolution before it")
        previous = self.places[-1] if self.places else Place(self._grid)
        if windows := call.adapter.windows(call.block, call.args):
            merged = previous.merged * (1 if windows.grid == previous.grid else 2)
            place = Place(windows.grid, 0, merged, windows)
            fits = windows.grid == tuple(-(-side // merged) for side in self._grid)
        else:
            place = Place(self._grid, value.shape[2] - self._grid[0] * self._grid[1])
            fits = 0 <= place.prefix <= _MAX_PREFIX
        if not fits:
            raise self._not_understood(f"its tokens do not match the patch grid {self._grid}")
        self.places.append(place)
        return place

    def _convolution(
        self, function: Any, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        output = self.operate(function, x, weight, *args, **kwargs)
        if not self._ran:
            self._grid = output.shape[2], output.shape[3]
            spans = []
            for axis in (2, 3):
                side, patch, cells = x.shape[axis], weight.shape[axis], output.shape[axis]
                padded = 0 <= side - self._inputs[axis] < patch
                tiles = side // patch == cells
                spans.append(
                    patch / (self._inputs[axis] if padded else side) if tiles else 1 / cells
                )
            self.patch_span = spans[0], spans[1]
        elif x.shape[1] == self._inputs[1] and not x.requires_grad and weight.shape[2] > 1:
            raise BicamError(_TWICE)
        return output

    def _fused(
        self,
        function: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if is_causal or query.shape[1] != key.shape[1]:
            raise self._not_understood("it is causal or has grouped queries")
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)

        def compute(hold: bool) -> Tensor:
            q, k = (query.detach(), key.detach()) if hold else (query, key)
            return function(q, k, value, attn_mask, scale=scale)

        factor = query.shape[-1] ** -0.5 if scale is None else scale
        attention = Attention(self._place(value), value, query, key, attn_mask, factor)
        return self.attend(attention, compute)

    def _note_softmax(self, function: Any, scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        weights = self.operate(function, scores, *args, **kwargs)
        if kwargs.get("dim", args[0] if args else None) in (-1, 3):
            self._softmax = scores, weights
        return weights

    def _follow(self, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = self.operate(function, x, *args, **kwargs)
        if self._softmax and x is self._softmax[1]:
            self._softmax = self._softmax[0], output
        return output

    def _matmul(self, function: Any, a: Tensor, b: Tensor) -> Tensor:
        if not self._softmax or a is not self._softmax[1]:
            return self.operate(function, a, b)
        attention = Attention(self._place(b), b, known_scores=self._softmax[0])
        self._softmax = None
        return self.attend(attention, lambda hold: (a.detach() if hold else a) @ b)

    def _multi_head(self, function: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        """torch shows this call as one opaque step, so it is spelled out here."""
        query, key, value, _, heads, weight, bias, bias_k, _, zero, _, out_weight, out_bias = args
        masks = kwargs.get("attn_mask"), kwargs.get("key_padding_mask"), bias_k
        if weight is None or zero or any(mask is not None for mask in masks):
            raise self._not_understood("nn.MultiheadAttention has a mask or separate widths")
        if query is key is value:
            parts = self.operate(F.linear, query.transpose(0, 1), weight, bias).chunk(3, -1)
        else:
            biases = [None] * 3 if bias is None else bias.chunk(3)
            each = zip((query, key, value), weight.chunk(3), biases, strict=True)
            parts = [self.operate(F.linear, x.transpose(0, 1), w, b) for x, w, b in each]
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
        output = self._fused(F.scaled_dot_product_attention, q, k, v).transpose(1, 2).flatten(2)
        return self.operate(F.linear, output, out_weight, out_bias).transpose(0, 1), None


_OUTSIDE: dict[Any, Callable[..., Any]] = {torch.conv2d: Watcher._convolution}
_INSIDE: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: Watcher._fused,
    F.multi_head_attention_forward: Watcher._multi_head,
    **named(Watcher._note_softmax, "softmax"),
    **named(Watcher._follow, "to", "type_as", "dropout"),
    **named(Watcher._matmul, "matmul", "__matmul__"),
}
