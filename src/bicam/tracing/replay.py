"""The fast path: with attention cut, only the rows that the head reads have a gradient.

Each block runs on all tokens with no graph. It is then called again on those rows alone, with
the attention output and the linear layers' results put in, which builds a graph one row wide.
The last block stops at its keys and values.

The model around the blocks is handed the rows followed by NaN, while the real tokens go from
block to block privately. So a head that reads anything else cannot give a plausible answer.
"""

from collections import deque
from contextlib import suppress
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.tracing.attention import Attention
from bicam.tracing.passes import Pass, Plan, recording
from bicam.tracing.rules import linearised
from bicam.tracing.watcher import Call, Compute, Enough, tokens_of, with_tokens


@final
class Replay(Pass):
    def __init__(self, plan: Plan, rows: int, depth: int) -> None:
        super().__init__(plan)
        self.rows, self.depth = rows, depth
        self._replaying = False
        self._linear: deque[Tensor | None] = deque()
        self._handed: tuple[Tensor, int] | None = None

    def run_block(self, call: Call) -> Any:
        given = call.args[0]
        if call.number < self.plan.first:
            return self.run_once(call, given)
        with recording():
            if self._handed is None:
                self._tokens, self._rows = given, given[:, : self.rows].clone()
            elif given is not self._handed[0] or given._version != self._handed[1]:
                raise RuntimeError("the model changes its tokens between blocks")
            torch.set_grad_enabled(False)
            self._replaying = False
            self._linear.clear()
            with suppress(Enough):
                self._tokens = tokens_of(self.run_once(call, self._tokens))
            self._replaying = True
            changes = {k: v for k, v in call.adapter.not_for_rows.items() if k in call.kwargs}
            output = self.run_once(call, self._rows, **changes)
            self._rows = tokens_of(output)
            unread = self.places[-1].prefix + 1 - self.rows
            handed = F.pad(self._rows, (0, 0, 0, unread), value=torch.nan)
            self._handed = handed, handed._version
        return with_tokens(output, handed)

    def attend(self, attention: Attention, compute: Compute) -> Tensor:
        assert self.call is not None
        if self.call.number < self.plan.first:
            return compute(False)
        if self._replaying:
            layer = self.layers[-1]
            layer.output = self.leaf(layer.output)
            return layer.output
        layer = self.note(attention)
        if self.call.number == self.depth - 1:
            layer.output = attention.weights(self.rows).to(attention.value.dtype) @ attention.value
            raise Enough
        output = compute(False)
        layer.output = output[:, :, : self.rows].clone()
        return output

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is not F.linear or not self.call or self.call.number < self.plan.first:
            return super().operate(function, *args, **kwargs)
        if not self._replaying:
            output = function(*args, **kwargs)
            by_token = output.shape[:-1] == self._tokens.shape[:-1]
            self._linear.append(output.narrow_copy(1, 0, self.rows) if by_token else None)
            return output
        if not self._linear or (known := self._linear.popleft()) is None:
            return function(*args, **kwargs)
        if not torch.is_grad_enabled():  # Before the attention, whose output is put in anyway.
            return known
        weight = args[1] if len(args) > 1 else kwargs["weight"]
        return linearised(args[0], known, lambda gradient: gradient @ weight.to(gradient.dtype))
