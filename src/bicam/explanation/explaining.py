"""`bicam.explain`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bicam.errors import BicamError, NotFiniteError
from bicam.explanation.question import Question
from bicam.explanation.result import Explanation
from bicam.images import Batch, Extras, Images, Inputs, Progress, list_images
from bicam.methods import DEFAULT, find_method
from bicam.models import Model, Source, load
from bicam.tracing import Changed, Grid, Structure, Tracer, structure_of


def explain(
    model: Source,
    images: Images,
    *,
    target: Any = None,
    classes: Any = None,
    top: int | None = None,
    versus: Any = None,
    inputs: Extras | None = None,
    method: str = DEFAULT,
    batch_size: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Explanation:
    """Map what helps and what hurts an output: by default the predicted class, or every value.

        bicam.explain(model, "safari.jpg", target="tusker", versus="zebra").plot()

    Args:
        model: The result of `load`, or anything that `load` takes.
        images: A path, a folder, a PIL image, a uint8 array or tensor; a sequence of those or of
            (image, label) pairs; a `Dataset`, a `DataLoader` or a Hugging Face dataset.
            A float tensor `[B, C, H, W]` or `[C, H, W]` is model input, already preprocessed.
        target: One class for all images, or one per image. A class is an index or a name.
        classes: Several classes for every image, or "all".
        top: Each image's k best classes.
        versus: Explain the difference to this class's logit; one class, or one per image.
            With no class given, the most likely other class is explained.
        inputs: The other arguments of the model's `forward` by name, with one row per image.
        method: A method's name. "bicam" is the paper's.
        batch_size: Images per pass. The default suits the device, the method and the image size.
        progress: Called with the images done and their total.
        settings: The method's own settings, such as `layers` or `temperature`.
    """
    cost = find_method(method).cost(settings)
    entries = list_images(images)
    question = Question.of(len(entries), target, classes, top, versus)
    loaded = load(model)
    parts = loaded.each_batch(
        lambda batch: explain_batch(loaded, batch, question.about(batch.numbers), method, settings),
        entries,
        inputs=inputs,
        batch_size=batch_size,
        memory=cost.memory,
        small=True,
        progress=progress,
    )
    return Explanation.join(parts, len(entries))


def model_structure(model: Model, inputs: Inputs, method: str) -> Structure:
    """For planning long work. It raises at once if the method does not apply to the model."""
    with model.frozen() as modules:
        structure = structure_of(model, modules, inputs)
    find_method(method).check(model, structure)
    return structure


def traced(
    model: Model, inputs: Inputs, question: Question, compute: Callable[[Tracer], Tensor]
) -> tuple[Tensor, Tracer]:
    """Give `compute` a tracer of these inputs on the frozen model."""
    with model.frozen() as modules:
        inputs = inputs.to(model.device)
        if not inputs.pixels.sum(dtype=torch.float32).isfinite():
            raise NotFiniteError("the input holds NaN or infinity")
        for probe_again in (False, True):
            tracer = Tracer(model, modules, inputs, question, probe_again)
            try:
                return compute(tracer), tracer
            except Changed:
                continue
    raise BicamError(
        f"the attention of {model.name} depends on what an image shows, as when it drops tokens "
        "or exits early, so its tokens have no fixed places"
    )


def explain_batch(
    model: Model,
    batch: Batch,
    question: Question,
    name: str,
    given: Mapping[str, Any],
    photos: bool = True,
) -> Explanation:
    """Without `photos`, the result has no copies of the images to draw on."""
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
    readout = tracer.structure.readout
    grid = tracer.own_grid or tracer.structure.grid_of(values.shape[2:])
    placing = _placing(grid, batch.inputs.pixels.shape[2:])
    return Explanation(
        values=values,
        classes=tracer.classes.cpu().contiguous(),
        logits=tracer.logits.cpu(),
        versus=None if tracer.versus is None else tracer.versus[:, 0].cpu(),
        names=readout.names,
        method=name,
        settings=settings,
        signed=method.signed,
        fast_path=tracer.took_fast_path,
        model=model.name,
        task=readout.task,
        geometry=tuple(replace(item.geometry, **placing) for item in batch.items),
        photos=tuple(batch.small_copies(model.known_preprocess)) if photos else (),
        sources=tuple(item.source for item in batch.items),
        synonyms=readout.labels.synonyms,
    )


def _placing(grid: Grid, shape: torch.Size) -> dict[str, Any]:
    """The fields of a `Geometry` that say where the grid lies in model input of this shape."""

    def shares(down: float, across: float) -> tuple[float, float]:
        return round(down / shape[0], 9), round(across / shape[1], 9)

    return {
        "offset": shares(*(axis.start for axis in grid)),
        "extent": shares(*(axis.cells * axis.pitch for axis in grid)),
        "border": shares(*(axis.before for axis in grid)) + shares(*(axis.after for axis in grid)),
    }
