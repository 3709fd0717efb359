"""The probe's pass: it notes each attention call, where its keys lie, and the modules around it."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.images import Inputs
from bicam.models import Model, Reading
from bicam.models.freezing import overriding
from bicam.tracing import graphs
from bicam.tracing.calls.attention import Attention, through_values
from bicam.tracing.calls.mode import SOFTMAXES, AttentionMode
from bicam.tracing.functions import every_spelling, first_tensor, in_graph
from bicam.tracing.places import boxes
from bicam.tracing.places.grids import TokenMap
from bicam.tracing.places.locating import Irregular, locate
from bicam.tracing.places.origins import Origins, boxes_of, set_boxes
from bicam.tracing.probing.gaps import Gaps, rejoined
from bicam.tracing.probing.noted import Call, drop_unused
from bicam.tracing.rules.overrides import as_leaf
from bicam.tracing.rules.unblocking import TO_NUMPY, UNBLOCKING, recording, with_normal_tensors
from bicam.tracing.structure import Block, is_pool

MAX_TOKENS = 16_384
_PRODUCTS = {F.linear, *every_spelling("matmul", "__matmul__", "mm")}
_TO_PYTHON = {*TO_NUMPY, Tensor.tolist}
IRREGULAR = "they form no regular grid, as when tokens are merged, rotated or of several sizes"

Layout = tuple[Hashable, ...]
"""Where each call's keys lie, in a form that can be compared."""


class Enough(BicamError):
    """The survey has seen the calls that it was to see."""


@final
class Survey(AttentionMode):
    """Attention is cut, and everything else from the pixels on is in the graph."""

    records = True

    def __init__(self, model: Model, modules: list[nn.Module], most: int | None = None) -> None:
        super().__init__()
        self.model, self.modules = model, modules
        self.calls: list[Call] = []
        self.layout: list[Hashable] = []
        self.first_read = math.inf
        """How many attention calls came before Python first read a value from the inputs."""
        self._most = most
        self.gaps = Gaps(model)
        self.softmaxes: list[tuple[graphs.Node, torch.Size, nn.Module]] = []
        """Each softmax or `exp`, with its shape."""
        self.convolutions: list[int] = []
        """How many attention calls came before each."""
        self.last_weight: Tensor | None = None
        self.in_place = False
        self._origins = Origins(self._note_read)
        self._running: list[nn.Module] = [model.module]
        self._located: list[tuple[Tensor, TokenMap | None]] = []

    @property
    def placed(self) -> list[Call]:
        return [call for call in self.calls if call.keys]

    @property
    def misplaced(self) -> str | None:
        return next((call.misplaced for call in self.calls if call.misplaced), None)

    def run(self, inputs: Inputs) -> Reading:
        self._shape = inputs.pixels.shape
        with ExitStack() as undo, recording():
            inputs = inputs.showing(inputs.pixels.detach().requires_grad_().clone())
            set_boxes(inputs.pixels, boxes.of_pixels(self._shape))
            extras = dict(inputs.extras)
            for name, extra in extras.items():
                if isinstance(extra, Tensor):
                    extras[name] = extra.clone()
                    set_boxes(extras[name], boxes.NOWHERE)
            for module in self.modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(overriding(module, "forward", self._visiting(module)))
            with self, self._origins:
                reading = self.model.read(Inputs(inputs.pixels, extras))
        drop_unused(self.calls, reading.columns)
        return reading

    def _note_read(self) -> None:
        self.first_read = min(self.first_read, len(self.calls) if self.placed else 0)

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self._origins.busy:
            return function(*args, **kwargs)
        if function in _TO_PYTHON:
            self._origins.note_export(args[0])
        if not in_graph(args):
            result = function(*args, **kwargs)
            return result if self.placed else rejoined(result, args)
        version = args[0]._version if in_graph(args[:1]) else None
        if rule := UNBLOCKING.get(function):
            result = rule(function, *args, **kwargs)
        else:
            result = with_normal_tensors(function, *args, **kwargs)
        self.in_place |= version is not None and version != args[0]._version
        if function in SOFTMAXES:
            self.softmaxes.append((result.grad_fn, result.shape, self._running[-1]))
        elif function in _PRODUCTS:
            self.last_weight = args[1] if len(args) > 1 else None
        elif function is torch.conv2d:
            self.convolutions.append(len(self.calls))
        if not in_graph(args[:1]):
            return result
        return self.gaps.checked(function, result, self._running[-1], bool(self.placed))

    def attend(self, attention: Attention) -> Tensor:
        value = attention.value
        if value.shape[-2] > MAX_TOKENS:
            raise BicamError(
                f"an input of {self._shape[2]} x {self._shape[3]} pixels gives {value.shape[-2]} "
                f"tokens, and bicam takes at most {MAX_TOKENS}: resize or crop it"
            )
        shape = attention.queries, value.shape[-2]
        operands = [x.grad_fn for x in vars(attention).values() if isinstance(x, Tensor)]
        call = Call(shape, boxes_of(value) is not None, self._running[-1], operands)
        self.calls.append(call)
        with self._unfollowed():
            call.in_head = attention.is_learned_pool
            if not call.in_head:
                self._locate_keys(call, value)
            keys = call.keys
            self.layout.append(keys and (keys.grid, tuple(keys.cells.tolist())))
            if len(self.calls) == self._most:
                raise Enough
            if call.keys is None:
                output = through_values(attention)
                if call.misplaced and not output.requires_grad:
                    _, output = as_leaf(output)  # To see whether it is used.
            else:
                call.is_softmax, call.source = _is_softmax(attention), value.grad_fn
                with torch.no_grad():
                    output = attention.output()
                call.leaf, output = as_leaf(output)
        call.result = output.grad_fn
        if call.sees_input or boxes_of(attention.query) is not None:
            set_boxes(output, boxes.NOWHERE)
        if isinstance(call.module, nn.MultiheadAttention):
            call.projection = call.module.out_proj
        return output

    @contextmanager
    def _unfollowed(self) -> Iterator[None]:
        self._origins.paused = True
        try:
            yield
        finally:
            self._origins.paused = False

    def _locate_keys(self, call: Call, value: Tensor) -> None:
        if (found := boxes_of(value)) is not None and found.real.isinf().any():
            call.misplaced = f"it {self._origins.lost_at}"
            return
        try:
            call.keys = self._locate(value, -1)
        except Irregular:
            call.misplaced = IRREGULAR

    def _locate(self, tokens: Tensor, channels: int) -> TokenMap | None:
        """Most layers have their tokens where the one before has."""
        found = boxes_of(tokens)
        if found is None or not found.ndim or found.real.isinf().any():
            return None
        found = boxes.union(found, [channels]).expand(tokens.narrow(channels, 0, 1).shape).flatten()
        for earlier, token_map in self._located:
            if earlier.shape == found.shape and torch.equal(earlier, found):
                return token_map
        if len(found) % self._shape[0]:
            raise Irregular
        self._located.append((found, locate(found, self._shape, self._origins.seen)))
        return self._located[-1][1]

    def _visiting(self, module: nn.Module) -> Callable[..., Any]:
        forward, thread = module.forward, threading.get_ident()

        @wraps(forward)
        def visit(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return forward(*args, **kwargs)
            given, calls = first_tensor([*args, *kwargs.values()]), len(self.calls)
            if calls and hasattr(module, "out_features") and not self.calls[-1].projection:
                self.calls[-1].projection = module
            source = None if given is None else given.grad_fn
            self._running.append(module)
            try:
                output = forward(*args, **kwargs)
            finally:
                self._running.pop()
            if len(self.calls) == calls + 1 and self.calls[-1].keys and source is not None:
                with self._unfollowed():
                    self._note_block(module, given, source, output)
            return output

        return visit

    def _note_block(self, module: nn.Module, given: Any, source: graphs.Node, output: Any) -> None:
        """Outer modules end later, so the largest that qualifies is kept."""
        call, result = self.calls[-1], first_tensor(output)
        if result is None or given.ndim < 3 or given.shape == self._shape:
            return
        is_residual = result.shape == given.shape and source in graphs.walk(
            result.grad_fn, lambda node: node is source or graphs.is_product(node)
        )
        if not is_residual and not is_pool(call.shape):
            return
        found = boxes_of(given)
        channels = 1 if found is not None and found.shape[-1:] != (1,) else -1
        try:
            tokens = self._locate(given, channels)
        except Irregular:
            return
        if tokens:
            results = len(output) if isinstance(output, tuple) else None
            call.block = Block(module, tokens, channels, call.projection, results)


def _is_softmax(attention: Attention) -> bool:
    """Whether explicit weights are just the softmax of the scores that came with them."""
    if attention.given_weights is None or attention.given_scores is None:
        return attention.given_weights is None
    given = attention.given_weights.detach()
    tolerance = max(1e-4, 2 * torch.finfo(given.dtype).eps)
    return torch.allclose(attention.weights(), given.float(), rtol=tolerance, atol=1e-6)
