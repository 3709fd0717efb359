"""A module together with what is needed to feed it and to read its output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, final

import torch
from torch import Tensor, nn

from bicam.errors import BicamError, check_count, failing_as
from bicam.images import (
    Batch,
    Entry,
    Extras,
    Images,
    Inputs,
    Photo,
    Preprocess,
    Progress,
    each_batch,
    is_model_input,
    list_images,
    read_extras,
)
from bicam.labels import labels_for
from bicam.models.embedding import embed
from bicam.models.freezing import frozen
from bicam.models.outputs import Output, pick
from bicam.models.readout import EMBEDDING, MULTI_LABEL, REGRESSION, SINGLE_LABEL, Reading, Readout
from bicam.models.registry import call, library_model
from bicam.models.squashing import Squashes


@final
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The result of `bicam.load`. Calling it on model input gives its float32 output columns."""

    module: nn.Module
    name: str
    preprocess: Preprocess | None
    labels: tuple[str, ...] | None
    stated_task: str | None = None
    """By the user or the model's config. Without one, the output's form decides."""
    output: Output | None = None
    prompts: tuple[str, ...] | None = None
    stated_device: bool = False
    """Whether the user chose the device, so that a cluster's workers must keep to its kind."""
    processor: Any = None
    """A vision-language model's, in place of `preprocess`."""

    def __repr__(self) -> str:
        steps = type(self.processor).__name__ if self.processor else self.preprocess
        return f"Model({self.name}; {self.task}; {steps or 'preprocessing unknown'})"

    @property
    def task(self) -> str:
        """As far as is known without running the model. A `Readout` has the last word."""
        return self.stated_task or SINGLE_LABEL

    @property
    def device(self) -> torch.device:
        return self._weight().device

    @property
    def dtype(self) -> torch.dtype:
        return self._weight().dtype

    def _weight(self) -> Tensor:
        return next((p for p in self.module.parameters() if p.is_floating_point()), torch.empty(0))

    def place(self, pixels: Tensor) -> Tensor:
        weight = self._weight()
        return pixels.to(weight.device, weight.dtype)

    def frozen(self) -> AbstractContextManager[list[nn.Module]]:
        """Eval mode, eager and no weight gradients, all undone on exit. Yields the modules."""
        return frozen(self.module)

    def read(self, inputs: Inputs, may_squash: bool = True) -> Reading:
        """Call the module as it is. A classifier's final softmax or sigmoid is looked through.

        A caller who knows that there is none saves the search with `may_squash`.
        """
        self._refuse_words()
        weight = self._weight()
        inputs = inputs.to(weight.device, weight.dtype)
        if self.stated_task == EMBEDDING:
            returned = (embed if self.output is None else call)(
                self.module, inputs.pixels, **inputs.extras
            )
            vectors = pick(returned, self.output, len(inputs), self.name).float()
            return Reading(vectors, Readout.of(1, EMBEDDING, None), False)
        if self.prompts:
            logits, neutral = self.module(inputs.pixels, **inputs.extras)
            labels = labels_for(self.labels, len(self.prompts), self.labels != self.prompts)
            return Reading(logits, Readout(self.task, labels), False, neutral)
        squashes = Squashes() if may_squash and self.stated_task != REGRESSION else None
        with squashes or nullcontext():
            returned = call(self.module, inputs.pixels, **inputs.extras)
            outputs = pick(returned, self.output, len(inputs), self.name)
        logits = squashes.behind(outputs) if squashes else None
        outputs, sigmoid = logits or (outputs, False)
        readout = Readout.of(outputs.shape[1], self.stated_task, self.labels, sigmoid)
        return Reading(readout.columns(outputs.float()), readout, logits is not None)

    def _refuse_words(self) -> None:
        if self.processor:
            raise BicamError(f"{self.name} answers questions in words, and has no classes: use ask")

    def __call__(self, inputs: Inputs | Tensor) -> Tensor:
        return self.read(inputs if isinstance(inputs, Inputs) else Inputs(inputs)).columns

    def infer(self, inputs: Inputs) -> Reading:
        """`read` in eval mode, with no graph."""
        what = f"cannot call {self.name} with the images and inputs={list(inputs.extras)}"
        with self.frozen(), torch.no_grad(), failing_as(what, TypeError):
            return self.read(inputs)

    def predict(
        self, images: Images, *, inputs: Extras | None = None, batch_size: int | None = None
    ) -> Tensor:
        """The logits or values, `[images, outputs]`, of anything that `explain` takes."""
        batches = self.each_batch(
            lambda batch: self.infer(batch.inputs).columns,
            list_images(images),
            inputs=inputs,
            batch_size=batch_size,
        )
        return torch.cat(list(batches))

    def each_batch[T](
        self,
        work: Callable[[Batch], T],
        entries: Sequence[Entry],
        *,
        inputs: Extras | None = None,
        batch_size: int | None = None,
        memory: int = 1,
        small: bool = False,
        failures: list[str] | None = None,
        progress: Progress | None = None,
    ) -> Iterator[T]:
        """`work` on batches of this model's input, which by default suit its `memory`."""
        if batch_size is not None:
            check_count("batch_size", batch_size)
        return each_batch(
            work,
            entries,
            self.require_preprocess,
            lambda image: batch_size or self.batch_size(image, memory),
            extras=read_extras(inputs, len(entries)),
            small=small,
            failures=failures,
            progress=progress,
        )

    def batch_size(self, image: Tensor, memory: int = 1) -> int:
        """Images like this one per batch, for work that holds `memory` times the usual memory."""
        usual = 8 if self.device.type == "cpu" else 256
        return max(1, usual * 256**2 // (memory * max(256**2, image[0].numel())))

    def require_preprocess(self) -> Preprocess:
        self._refuse_words()
        if steps := self.preprocess or self._own_preprocess:
            return steps
        raise BicamError(
            f"the preprocessing of {self.name} is unknown, so it cannot take photos: give "
            "load() a preprocess (or --size, --mean and --std), or pass preprocessed tensors"
        )

    @property
    def known_preprocess(self) -> Preprocess | None:
        """The given one, or the model's own if photos have called for it."""
        return self.preprocess or vars(self).get("_own_preprocess")

    @cached_property
    def _own_preprocess(self) -> Preprocess | None:
        """Tensors need none, so that of a module which the user loaded is fetched late."""
        library = library_model(self.module)
        return library.adapter.preprocess(library.model, download=True) if library else None

    def as_classifier(self, readout: Readout, what: str) -> Model:
        """For work that needs classes. One output with no stated task is then a binary logit."""
        readout.require_classes(what)
        return replace(self, stated_task=MULTI_LABEL) if readout.as_it_is else self

    def example(self, image: Photo) -> Tensor:
        """Zeros in the shape of this image as model input or, for a photo, of a square one."""
        if is_model_input(image):
            return torch.zeros(image.shape)
        steps = self.require_preprocess()
        if steps.pipeline and not steps.pipeline.converts and isinstance(steps.size, int):
            with suppress(BicamError):  # It may not resize, and the model may take one size only.
                return torch.zeros_like(steps.apply(image).input)
        return self.blank_input(any_shape=True)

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
