"""A function mode that finds each attention call of a pass, whichever way it is written."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bicam.tracing.calls import spellings
from bicam.tracing.calls.attention import Attention
from bicam.tracing.calls.spellings import Product
from bicam.tracing.functions import by_position, every_spelling, getter
from bicam.tracing.rules.unblocking import is_recording, recording, switches_grad

# A tensor that stems from a softmax carries this attribute: a list of the scores, moved as it
# was, or an empty one once it has been mixed with something.
_SCORES = "_bicam_scores"
_REARRANGING = {
    *every_spelling("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"),
    *every_spelling("transpose", "permute", "movedim", "swapaxes", "squeeze", "unsqueeze"),
    getter("mT"),
}
_SLICING = {*every_spelling("__getitem__", "narrow")}
_KEEPING = {
    *every_spelling("to", "type", "type_as", "float", "half", "bfloat16", "double"),
    *every_spelling("dropout", "contiguous", "clone", "detach"),
}


class AttentionMode(TorchFunctionMode, ABC):
    """Sends each attention call to `attend`, and every other torch function to `operate`.

    Inside those two the mode is off, unless they enter it again by `with self:`.
    """

    records = False
    """Whether to build a graph even where the model turns gradients off."""

    @abstractmethod
    def attend(self, attention: Attention) -> Tensor:
        """The attention's output, with the leading axes of its `value`."""

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout and not kwargs["training"]:  # One call in seven, and it does nothing.
            return args[0]
        handle = _HANDLERS.get(func, AttentionMode._other)
        if kwargs:
            args, kwargs = by_position(func, args, kwargs)
            if isinstance(kwargs.get("out"), Tensor):
                handle = AttentionMode._into
        if self.records and not is_recording() and not switches_grad(func):
            with recording():
                return handle(self, func, *args, **(kwargs or {}))
        return handle(self, func, *args, **(kwargs or {}))

    def _other(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self.operate(function, *args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        for arg in args[:3]:
            if hasattr(arg, _SCORES) and _stands_for(arg, function, args[0], result):
                scores = getattr(arg, _SCORES)
                if function in _REARRANGING or function in _SLICING:
                    scores = [function(s.contiguous(), *args[1:], **kwargs) for s in scores]
                elif function not in _KEEPING:
                    scores = []
                setattr(result, _SCORES, scores)
        return result

    def _into(self, function: Any, /, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        """Autograd takes no `out=`, but it does take a copy."""
        with self:
            result = function(*args, **kwargs)
            return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    def _softmax(self, function: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """`exp` counts too, as the heart of a softmax that is written by hand."""
        weights = self.operate(function, *args, **kwargs)
        if weights.ndim > 1:
            setattr(weights, _SCORES, [] if function in _EXP else [*args[:1]])
        return weights

    def _fused(self, function: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.attend(spellings.fused(*args, **kwargs))

    def _multi_head(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:  # A mode is off while it handles a call.
            return spellings.multi_head(*args, **kwargs)

    def _matmul(self, function: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if (at := _weights_among(args)) is None:
            return self._other(function, *args, **kwargs)
        product = spellings.AS_WRITTEN if at == 0 else spellings.TRANSPOSED
        return self._explicit(args[at], args[1 - at], product)

    def _einsum(self, function: Any, /, equation: Any, *operands: Any) -> Tensor:
        if len(operands) == 1 and isinstance(operands[0], list | tuple):
            operands = tuple(operands[0])
        product, at = None, _weights_among(operands)
        if at is not None:
            product = spellings.einsum_product(equation, (operands[0].ndim, operands[1].ndim), at)
        if at is None or product is None:
            return self._other(function, equation, *operands)
        return self._explicit(operands[at], operands[1 - at], product)

    def _explicit(self, given: Tensor, values: Tensor, product: Product) -> Tensor:
        scores = next(map(product.weights, getattr(given, _SCORES)), None)
        weights, values = product.weights(given), product.values(values)
        if weights.shape[:-2] != values.shape[:-2]:
            leading = torch.broadcast_shapes(weights.shape[:-2], values.shape[:-2])
            weights, values = (x.expand(*leading, -1, -1) for x in (weights, values))
            scores = None if scores is None else scores.expand_as(weights)
        output = self.attend(Attention(values, given_scores=scores, given_weights=weights))
        with self:
            return product.back(output)


def _stands_for(weights: Tensor, function: Any, first: Any, result: Tensor) -> bool:
    """Whether the result has all the weights, or most, as when a sink's column is dropped."""
    if function in _SLICING and weights is first:
        return 2 * result.numel() > weights.numel()
    return result.numel() == weights.numel()


def _weights_among(operands: tuple[Any, ...]) -> int | None:
    """Which of two operands came from a softmax, if the other could be a batch of values."""
    if len(operands) != 2:
        return None
    found = [at for at in (0, 1) if hasattr(operands[at], _SCORES) and operands[1 - at].ndim > 2]
    return found[0] if found else None


_EXP = every_spelling("exp", "exp_")
SOFTMAXES = every_spelling("softmax") + _EXP
_HANDLERS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: AttentionMode._fused,
    F.multi_head_attention_forward: AttentionMode._multi_head,
    torch.einsum: AttentionMode._einsum,
    **dict.fromkeys(SOFTMAXES, AttentionMode._softmax),
    **dict.fromkeys(every_spelling("matmul", "__matmul__", "bmm"), AttentionMode._matmul),
}
