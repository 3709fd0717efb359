"""A module together with what is needed to feed it and to read its output."""

import hashlib
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.images import Preprocess
from bicam.labels import Labels, labels_for
from bicam.models.adapter import NO_HEAD
from bicam.models.registry import library_model, logits_of, wrapped_attribute

SINGLE_LABEL, MULTI_LABEL = "single-label", "multi-label"

# Flags and forwards are shared between threads, and two models may share a backbone.
_lock = threading.RLock()


def probabilities(logits: Tensor, task: str) -> Tensor:
    return logits.sigmoid() if task == MULTI_LABEL else logits.softmax(-1)


@contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute, and leave no trace of it afterwards."""
    attributes = vars(owner)
    had, old = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had:
            attributes[name] = old
        else:
            del attributes[name]


def _set_learning(weights: list[nn.Parameter], learning: bool) -> None:
    for weight in weights:
        weight.requires_grad = learning


@final
@dataclass(eq=False, repr=False)
class Model:
    """The result of `bicam.load`. Calling it on model input gives float32 logits.

    A head with one logit z is presented as two classes with logits -z and z, and a sigmoid.
    """

    module: nn.Module
    name: str
    preprocess: Preprocess | None
    labels: tuple[str, ...] | None
    task: str
    one_logit: bool = False

    def __repr__(self) -> str:
        return f"Model({self.name}; {self.task}; {self.preprocess or 'preprocessing unknown'})"

    @property
    def device(self) -> torch.device:
        return self._weight().device

    @property
    def dtype(self) -> torch.dtype:
        return self._weight().dtype

    def _weight(self) -> Tensor:
        return next((p for p in self.module.parameters() if p.is_floating_point()), torch.empty(0))

    def __call__(self, inputs: Tensor) -> Tensor:
        output = logits_of(self.module, self.place(inputs))
        if not isinstance(output, Tensor) or output.ndim > 2:
            raise BicamError(NO_HEAD.format(name=self.name))
        if output.numel() == len(inputs):
            self.note_one_logit()
            output = output.reshape(-1, 1)
            output = torch.cat([-output, output], dim=1)
        if output.ndim != 2 or len(output) != len(inputs):
            raise BicamError(f"{self.name} gave {list(output.shape)} for {len(inputs)} images")
        return output.float()

    def note_one_logit(self) -> None:
        """The size of a user's own head shows only when it runs."""
        self.one_logit, self.task = True, MULTI_LABEL
        if self.labels and len(self.labels) == 1:
            self.labels = (f"not {self.labels[0]}", *self.labels)

    def place(self, inputs: Tensor) -> Tensor:
        weight = self._weight()
        return inputs.to(weight.device, weight.dtype)

    def predict(self, inputs: Tensor) -> Tensor:
        """Logits in eval mode, with no graph."""
        with self.frozen(), torch.no_grad():
            return self(inputs)

    def class_names(self, count: int) -> Labels:
        return labels_for(self.labels, count)

    def require_preprocess(self) -> Preprocess:
        if self.preprocess is None and (library := library_model(self.module)):
            self.preprocess = library[0].preprocess(library[1], download=True)
        if self.preprocess is None:
            raise BicamError(
                f"the preprocessing of {self.name} is unknown, so it cannot take photos: give "
                "load() a preprocess (or --size, --mean and --std), or pass preprocessed tensors"
            )
        return self.preprocess

    def blank_input(self, any_shape: bool = False) -> Tensor:
        """Zeros in the shape of every preprocessed photo or, with `any_shape`, of a square one."""
        steps = self.require_preprocess()
        if not isinstance(shape := steps.crop or steps.size, tuple):
            if not any_shape:
                raise BicamError(
                    "this needs inputs of one shape: give a crop, or a size such as 224x224"
                )
            shape = shape, shape
        return torch.zeros(len(steps.mean), *shape)

    def batch_size(self, image: Tensor, weight: int = 1) -> int:
        """Images like this one per batch, for work that holds `weight` times the usual memory."""
        usual = 8 if self.device.type == "cpu" else 256
        return max(1, usual * 256**2 // (weight * max(256**2, image[0].numel())))

    @contextmanager
    def frozen(self) -> Iterator[list[nn.Module]]:
        """Eval mode, eager and no weight gradients, all undone on exit. Yields the modules."""
        with _lock, ExitStack() as undo, torch.inference_mode(False):
            modules = list(self.module.modules())
            weights = [p for m in modules for p in m._parameters.values() if p is not None]
            if weights and weights[0].is_inference():  # Such tensors cannot enter a graph.
                for module in modules:
                    for kind in ("_parameters", "_buffers"):
                        held = vars(module)[kind].items()
                        clones = {name: t if t is None else t.detach().clone() for name, t in held}
                        undo.enter_context(overriding(module, kind, clones))
                weights = []
            learning = [weight for weight in weights if weight.requires_grad]
            undo.callback(_set_learning, learning, True)
            _set_learning(learning, False)
            for module in modules:
                for flag in ("training", "grad_checkpointing"):
                    if vars(module).get(flag):
                        undo.enter_context(overriding(module, flag, False))
                if module._modules and (inner := wrapped_attribute(module)):
                    undo.enter_context(overriding(module, "forward", getattr(module, inner)))
            if "torch._dynamo" in sys.modules:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            yield modules

    def identity(self) -> dict[str, Any]:
        """What stored results depend on: a fingerprint of the weights, and the preprocessing."""
        digest = hashlib.sha256()
        for tensor in self.module.state_dict().values():
            if isinstance(tensor, Tensor):
                digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        preprocess = self.preprocess and self.preprocess.stored()
        return {"weights": digest.hexdigest(), "preprocess": preprocess}
