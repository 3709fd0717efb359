"""The fast path: with attention cut, only the rows that the head reads have a gradient.

The model runs on all its tokens with no graph. From the first cut on, each tensor of tokens has
a twin, which holds those rows alone and is in the graph. An operation that treats each token
alike is repeated on the twins, except that a linear layer's rows are copied from its result.
Where the head picks its rows out, it is handed the twin's.

After the last attention, only the twins are computed and the other tokens are NaN. So a head that
has started to read anything else cannot give a plausible answer.
"""

import math
from collections import Counter
from typing import Any, NamedTuple, final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.errors import is_out_of_memory
from bicam.tracing.calls.attention import ALL, Attention
from bicam.tracing.functions import every_spelling
from bicam.tracing.passes.general import Pass
from bicam.tracing.passes.options import PassOptions
from bicam.tracing.rules.overrides import as_leaf, linearised
from bicam.tracing.structure import Site, Structure

_TWIN = "_bicam_twin"
_RESHAPES = set(every_spelling("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"))
_RESHAPES |= {Tensor.view_as, Tensor.reshape_as}
_PICKS = {*every_spelling("__getitem__", "select", "narrow", "index_select", "split", "unbind")}
_IN_PLACE = {*every_spelling("add_", "sub_", "mul_", "div_", "relu_", "clamp_", "addcmul_")}
_IN_PLACE |= {*every_spelling("__iadd__", "__isub__", "__imul__", "__itruediv__", "copy_")}
_MOST_PICKED = 32
"""Tokens that a head may pick out at once, such as a class token with its registers."""


class Twin(NamedTuple):
    rows: Tensor
    axis: int
    """The axis of the tokens, counted from the end."""
    tokens: int


def _twin_of(value: Any) -> Twin | None:
    if type(value) in (list, tuple):
        for entry in value:
            if twin := _twin_of(entry):
                return twin
        return None
    return getattr(value, _TWIN, None)


@final
class FastPass(Pass):
    """Its result holds only if `dead_ends` has none that the probe did not count too."""

    def __init__(self, structure: Structure, options: PassOptions) -> None:
        super().__init__(structure, options)
        self.rows = structure.rows or ALL
        self.dead_ends: Counter[int] = Counter()
        """After each attention call, how many operations got a twin and gave none."""

    @property
    def _is_past_attention(self) -> bool:
        return self.calls_seen == len(self.structure.calls)

    def attend_at(self, site: Site, attention: Attention) -> Tensor:
        read_queries = range(attention.queries)[self.rows]
        if len(read_queries) == attention.queries:
            return super().attend_at(site, attention)  # A pool's few queries need no twin.
        layer, value = self.keep_layer(site, attention), attention.value
        with torch.no_grad():
            if self._is_past_attention:
                rows = attention.weights(self.rows).to(value.dtype) @ value
                output = rows.new_full((*rows.shape[:2], site.shape[0], rows.shape[3]), torch.nan)
            else:
                output = attention.output()
                rows = output[:, :, self.rows].clone()
        layer.output, rows = as_leaf(rows)
        setattr(output, _TWIN, Twin(rows, -2, site.shape[0]))
        return output

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.layers or not (twin := _twin_of(args)):
            return super().operate(function, *args, **kwargs)
        if function is F.linear and twin.axis != -1 and hasattr(args[0], _TWIN):
            return self._linear(twin, *args, **kwargs)
        if function in _IN_PLACE or kwargs.get("inplace"):
            rows = self._on_twins(function, twin, args, kwargs, copy=True)
            result = function(*map(_detached, args), **kwargs)
            vars(result).pop(_TWIN, None)
            return self._joined(result, rows, twin)
        result = function(*map(_detached, args), **kwargs)
        parts = result if type(result) in (tuple, list) else [result]
        if result is args[0] or not parts or not isinstance(parts[0], Tensor):
            return result
        if function in _RESHAPES and hasattr(args[0], _TWIN):
            return self._joined(result, _reshaped(twin, args[0].shape, result.shape), twin)
        rows = self._on_twins(function, twin, args, kwargs)
        if function in _PICKS and _token_axis(parts[0], _first(rows), twin) is None:
            return self._picked(function, twin, args, kwargs, result)
        if isinstance(result, Tensor):
            return self._joined(result, rows, twin)
        for part, part_rows in zip(parts, rows or [None] * len(parts), strict=False):
            self._joined(part, part_rows, twin)
        return result

    def _joined(self, result: Tensor, rows: Any, source: Twin) -> Tensor:
        """`result` with `rows` as its twin, if that is what they are."""
        if (axis := _token_axis(result, rows, source)) is None:
            self.dead_ends[self.calls_seen] += 1
        else:
            setattr(result, _TWIN, Twin(rows, axis, source.tokens))
        return result

    def _rows_of(self, tokens: Tensor, axis: int) -> Tensor:
        return tokens.narrow_copy(axis, self.rows.start, self.rows.stop - self.rows.start)

    def _linear(self, twin: Twin, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._is_past_attention:
            rows = F.linear(twin.rows, weight, bias)
            result = rows.new_full((*x.shape[:-1], len(weight)), torch.nan)
        else:
            result = F.linear(x, weight, bias)
            known = self._rows_of(result, twin.axis)
            rows = linearised(twin.rows, known, lambda g: g @ weight.to(g.dtype))
        setattr(result, _TWIN, twin._replace(rows=rows))
        return result

    def _on_twins(
        self, function: Any, twin: Twin, args: Any, kwargs: Any, copy: bool = False
    ) -> Any:
        """The operation on the rows alone, or None if it does not take them."""
        try:
            return super().operate(function, *self._narrowed(args, twin, copy), **kwargs)
        except (RuntimeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            return None

    def _narrowed(self, arg: Any, twin: Twin, copy: bool) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)([self._narrowed(entry, twin, copy) for entry in arg])
        if not isinstance(arg, Tensor):
            return arg
        if own := getattr(arg, _TWIN, None):
            return own.rows.clone() if copy else own.rows
        has_tokens = arg.ndim >= -twin.axis and arg.shape[twin.axis] == twin.tokens
        return self._rows_of(arg, twin.axis) if has_tokens else arg

    def _picked(self, function: Any, twin: Twin, args: Any, kwargs: Any, result: Any) -> Any:
        """Pick among the twin's positions in the same way, to see what was asked for."""
        source, count = args[0], twin.rows.numel()
        parts = [result] if isinstance(result, Tensor) else list(result)
        is_small = [part.numel() <= _MOST_PICKED * source.numel() // twin.tokens for part in parts]
        if any(is_small) and hasattr(source, _TWIN):
            places = torch.full(source.shape, -1, dtype=torch.int32, device=source.device)
            own = places.narrow(twin.axis, self.rows.start, self.rows.stop - self.rows.start)
            own.copy_(torch.arange(count, device=source.device).view(own.shape))
            wanted = function(places, *args[1:], **kwargs)
            for number, at in enumerate([wanted] if isinstance(wanted, Tensor) else wanted):
                if is_small[number] and (at >= 0).any():
                    picked = twin.rows.flatten().index_select(0, at.flatten().clamp(min=0))
                    parts[number] = torch.where(at >= 0, picked.view(at.shape), parts[number])
        self.dead_ends[self.calls_seen] += sum(not part.requires_grad for part in parts)
        return parts[0] if isinstance(result, Tensor) else type(result)(parts)


def _detached(arg: Any) -> Any:
    if type(arg) in (list, tuple):
        return type(arg)(map(_detached, arg))
    return arg.detach() if isinstance(arg, Tensor) and arg.requires_grad else arg


def _first(rows: Any) -> Any:
    return rows[0] if isinstance(rows, tuple | list) and rows else rows


def _token_axis(whole: Tensor, rows: Any, source: Twin) -> int | None:
    """The one axis on which `whole` has all the tokens and `rows` the twin's, if they so differ."""
    if not isinstance(rows, Tensor) or rows.ndim != whole.ndim:
        return None
    shape, count = whole.shape, source.rows.shape[source.axis]
    for axis in range(-len(shape), 0):
        if shape[axis] == source.tokens:
            narrow = list(shape)
            narrow[axis] = count
            if tuple(narrow) == rows.shape:
                return axis
    return None


def _reshaped(twin: Twin, old: torch.Size, new: torch.Size) -> Tensor | None:
    """The twin of a reshaped tensor, if the tokens still have an axis to themselves."""
    before = math.prod(old[: twin.axis])
    for axis, length in enumerate(new):
        if length == twin.tokens and math.prod(new[:axis]) == before:
            return twin.rows.reshape(*new[:axis], twin.rows.shape[twin.axis], *new[axis + 1 :])
    return None
