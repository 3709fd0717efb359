"""Looking through a model's own final softmax, log-softmax or sigmoid, to its logits."""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SOFTMAXES = ("softmax", "log_softmax", "logsumexp")
_SIGMOIDS = ("sigmoid", "sigmoid_", "logsigmoid", "expit")
_IS_SIGMOID = {
    getattr(owner, name): name in _SIGMOIDS
    for owner in (torch, torch.special, F, Tensor)
    for name in _SOFTMAXES + _SIGMOIDS
    if hasattr(owner, name)
}


class Logits(NamedTuple):
    values: Tensor
    sigmoid: bool


@final
class Squashes(TorchFunctionMode):
    """Notes what goes into each softmax and sigmoid of a pass that has one row per image."""

    def __init__(self) -> None:
        super().__init__()
        self._noted: list[Logits] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _IS_SIGMOID and args and sum(side > 1 for side in args[0].shape[1:]) <= 1:
            self._noted.append(Logits(args[0].clone(), _IS_SIGMOID[func]))
        return func(*args, **(kwargs or {}))

    def behind(self, outputs: Tensor) -> Logits | None:
        """The logits of which `outputs` are the probabilities or their logarithms, if any.

        Values are compared, so it does not matter how the result was reshaped, cast or picked.
        """
        tolerance = 4 * max(torch.finfo(outputs.dtype).eps, 1e-5)
        for noted, sigmoid in reversed(self._noted):
            if noted.numel() != outputs.numel():
                continue
            logits = noted.reshape(outputs.shape)
            squash: Callable[[Tensor], Tensor] = torch.sigmoid if sigmoid else _softmax
            chances, given = squash(logits.float()), outputs.float()
            slack = max(tolerance, 4 * torch.finfo(noted.dtype).eps)
            if any((chances - form).abs().max() <= slack for form in (given, given.exp())):
                return Logits(logits, sigmoid)
        # A hand-written softmax, or the mean of several, has no one set of logits behind it.
        is_distribution = outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() <= tolerance
        if outputs.shape[1] > 1 and is_distribution:
            return Logits(outputs.float().clamp(min=1e-37).log(), False)
        return None


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(1)
