"""`bicam.explain`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bicam.errors import BicamError, NotFiniteError, check_count
from bicam.explanation.question import Question
from bicam.explanation.result import Explanation
from bicam.images import Batch, Images, batches, in_halves, list_images
from bicam.methods import DEFAULT, find_method
from bicam.models import Model, Source, load
from bicam.tracing import Changed, Layout, Tracer, layout_of


def explain(
    model: Source,
    images: Images,
    *,
    target: Any = None,
    classes: Any = None,
    top: int | None = None,
    versus: Any = None,
    method: str = DEFAULT,
    batch_size: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    **settings: Any,
) -> Explanation:
    """Map what helps and what hurts a class. With no class given, the predicted one.

        bicam.explain(model, "safari.jpg", target="tusker", versus="zebra").plot()

    Args:
        model: The result of `load`, or anything that `load` takes.
        images: A path, a folder, a PIL image, a uint8 array or tensor, or a sequence of those.
            A float tensor `[B, C, H, W]` or `[C, H, W]` is model input, already preprocessed.
        target: One class for all images, or one per image. A class is an index or a name.
        classes: Several classes for every image, or "all".
        top: Each image's k best classes.
        versus: Explain the difference to this class's logit; one class, or one per image.
            With no class given, the most likely other class is explained.
        method: A method's name. "bicam" is the paper's.
        batch_size: Images per pass. The default suits the device, the method and the image size.
        progress: Called with the images done and their total.
        settings: The method's own settings, such as `layers` or `temperature`.
    """
    chosen = find_method(method)
    chosen.settings(settings)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    sources = list_images(images)
    question = Question.of(len(sources), target, classes, top, versus)
    loaded = load(model)

    def size(image: Tensor) -> int:
        return batch_size or loaded.batch_size(
            image, 4 if settings.get("thorough") else chosen.memory
        )

    def work(batch: Batch, start: int, part: range) -> Explanation:
        some = Batch(batch.inputs[part.start : part.stop], batch.items[part.start : part.stop])
        return explain_batch(
            loaded, some, question[start + part.start : start + part.stop], method, settings
        )

    parts, done = [], 0
    for batch in batches(sources, loaded.require_preprocess, size):
        parts += in_halves(partial(work, batch, done), range(len(batch.items)))
        done += len(batch.items)
        if progress:
            progress(done, len(sources))
    return Explanation.join(parts)


def model_layout(model: Model, image: Tensor, method: str) -> Layout:
    """For planning long work. It raises at once if the method does not apply to the model."""
    with model.frozen() as modules:
        layout = layout_of(model, modules, image[None])
    find_method(method).check(model, layout)
    return layout


def traced(
    model: Model, inputs: Tensor, question: Question, compute: Callable[[Tracer], Tensor]
) -> tuple[Tensor, Tracer]:
    """Give `compute` a tracer of these inputs on the frozen model."""
    inputs = inputs.to(model.device)
    if not inputs.sum(dtype=torch.float32).isfinite():
        raise BicamError("the input holds NaN or infinity")

    def choose(logits: Tensor) -> tuple[Tensor, Tensor | None]:
        return question.choose(logits, model.class_names(logits.shape[1]))

    with model.frozen() as modules:
        tracer = Tracer(model, modules, inputs, choose)
        try:
            return compute(tracer), tracer
        except Changed:
            return compute(tracer), tracer


def explain_batch(
    model: Model, batch: Batch, question: Question, name: str, given: dict[str, Any]
) -> Explanation:
    method = find_method(name)
    settings = method.settings(given)
    if question.versus is not None and not method.by_class:
        raise BicamError(f"{name} gives one map for all classes, so it cannot explain versus")
    values, tracer = traced(model, batch.inputs, question, lambda tracer: method(tracer, settings))
    values = values.cpu().contiguous()
    if not values.isfinite().all():
        raise NotFiniteError(
            f"the {name} map holds NaN or infinity: try float32 or bfloat16 weights"
        )
    extent = tracer.layout.extent(tuple(values.shape[2:]))
    return Explanation(
        values=values,
        classes=tracer.classes.cpu().contiguous(),
        logits=tracer.logits.cpu(),
        versus=None if tracer.versus is None else tracer.versus[:, 0].cpu(),
        names=model.class_names(tracer.logits.shape[1]).names,
        method=name,
        settings=settings,
        signed=method.signed,
        fast_path=tracer.replayed,
        model=model.name,
        task=model.task,
        geometry=tuple(replace(item.geometry, extent=extent) for item in batch.items),
        photos=tuple(replace(batch, inputs=tracer.inputs).small_copies(model.preprocess)),
        sources=tuple(item.source for item in batch.items),
    )
