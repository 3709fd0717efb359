"""Looking through a model's own final softmax, log-softmax or sigmoid, to its logits."""

from typing import Any, NamedTuple, final

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bicam.models.readout import Readout


class Logits(NamedTuple):
    values: Tensor
    sigmoid: bool


class _Guess(NamedTuple):
    """The logits may be this factor times a function's argument."""

    factor: int
    sigmoid: bool


class _Noted(NamedTuple):
    logits: Logits
    unless: Tensor | None = None
    """Outputs that equal this are not its probabilities."""


_SOFTMAX, _SIGMOID, _NEGATED = _Guess(1, False), _Guess(1, True), _Guess(-1, True)
_BY_NAME = {
    ("softmax", "log_softmax"): [_SOFTMAX],
    ("sigmoid", "sigmoid_", "logsigmoid", "expit"): [_SIGMOID],
    # The parts of one that is written by hand.
    ("logsumexp", "max", "amax"): [_SOFTMAX],
    ("exp",): [_SOFTMAX, _SIGMOID, _NEGATED],
    ("softplus",): [_NEGATED],
    ("tanh",): [_Guess(2, True)],
}
_ALSO_HEADS = ("exp", "softplus", "tanh")
"""Functions that may also end a regression's head, whose output is then no probability.

Values alone cannot tell: far below zero, `exp(x)` and `softplus(x)` are nearly `sigmoid(x)`.
"""
_GUESSES = {
    getattr(owner, name): guesses
    for names, guesses in _BY_NAME.items()
    for name in names
    for owner in (torch, torch.special, F, Tensor)
    if hasattr(owner, name)
}


@final
class Squashes(TorchFunctionMode):
    """Notes every table of a pass that may be the logits of a softmax or a sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self._noted: list[_Noted] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _GUESSES and _is_table(given := args[0] if args else kwargs.get("input")):
            guessed = [Logits(factor * given, sigmoid) for factor, sigmoid in _GUESSES[func]]
            result = func(*args, **(kwargs or {}))
            unless = result if func.__name__ in _ALSO_HEADS else None
            self._noted += [_Noted(logits, unless) for logits in guessed]
            return result
        if func is Tensor.__getitem__ and self._noted and _is_table(args[0]):
            self._note_picked(*args)
        return func(*args, **(kwargs or {}))

    def _note_picked(self, table: Tensor, index: Any) -> None:
        """Some of the probabilities, taken on their own, are the sigmoids of their log-odds."""
        if table.ndim == 2 and (logits := self._matching(table)):
            readout = Readout.of(table.shape[1], None, None, logits.sigmoid)
            log_odds = readout.against_rivals(logits.values, 1)
            self._noted.append(_Noted(Logits(log_odds[index], True)))

    def _matching(self, outputs: Tensor) -> Logits | None:
        """The earliest that fits, as later ones have had their maximum or logsumexp taken off."""
        given = outputs.detach().float()
        for (noted, sigmoid), unless in self._noted:
            is_cut_off = outputs.requires_grad and not noted.requires_grad
            is_lone = outputs.shape[1] == 1 and not sigmoid
            if noted.numel() != outputs.numel() or is_cut_off or is_lone:
                continue
            if unless is not None and torch.equal(unless.float().reshape(given.shape), given):
                continue
            logits = noted.reshape(outputs.shape)
            chances = logits.detach().float()
            chances = chances.sigmoid() if sigmoid else chances.softmax(1)
            slack = max(_tolerance(outputs), _tolerance(noted))
            if any((chances - form).abs().max() <= slack for form in (given, given.exp())):
                return Logits(logits, sigmoid)
        return None

    def behind(self, outputs: Tensor) -> Logits | None:
        """The logits of which `outputs` are the probabilities or their logarithms, if any.

        Values are compared, so it does not matter how the result was reshaped or cast.
        """
        if logits := self._matching(outputs):
            return logits
        # The mean of several softmaxes has no one set of logits behind it.
        sums_to_one = (outputs.sum(1) - 1).abs().max() <= _tolerance(outputs)
        if outputs.shape[1] > 1 and outputs.min() >= 0 and sums_to_one:
            return Logits(outputs.float().clamp(min=1e-37).log(), False)
        return None


def _is_table(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0
    return is_float and sum(side > 1 for side in value.shape[1:]) <= 1


def _tolerance(values: Tensor) -> float:
    return 4 * max(torch.finfo(values.dtype).eps, 1e-5)
