"""`bicam.attack`: from photos to lossless images that fool the model when read back."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, final

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from bicam.adversarial import attacks
from bicam.adversarial.adaptive import adaptive
from bicam.batching import in_batches
from bicam.errors import BicamError, check_choice, check_count, noting
from bicam.explanation import explain
from bicam.files import PathLike, is_path, mark, save_output
from bicam.images import (
    Extras,
    Images,
    Inputs,
    Photo,
    Preprocess,
    list_images,
    read_extras,
    rows_of,
)
from bicam.images.batches import is_model_input
from bicam.models import MULTI_LABEL, SINGLE_LABEL, Model, Readout, Source, load
from bicam.tracing import differentiable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = ("pgd", "cw", "mi-fgsm", "fgsm", "adaptive")
_STEPS = {"cw": 50, "adaptive": 30}


def png(image: Image.Image, notes: PngInfo | None = None) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=notes)
    return buffer.getvalue()


def as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


@final
@dataclass(frozen=True)
class Attacked:
    """Both images are the photo at the size that the model resizes it to, before any crop.

    Preprocessing them again changes no pixel, so the attack survives being saved and read.
    """

    source: str | None
    clean: Image.Image
    image: Image.Image
    before: str
    after: str
    fooled: bool
    inputs: Extras = field(default_factory=dict)
    """This photo's row of the model's other arguments, which the attack leaves alone."""

    def save(self, path: PathLike) -> None:
        check_choice(f"the extension of {path}", str(path)[-4:].lower(), [".png"])
        notes = PngInfo()
        notes.add_text("Software", mark("attacked photo"))
        save_output(path, "attacked photo", png(self.image, notes), [self.source])

    def plot(self, model: Source, **options: Any) -> Figure:
        """The clean and the attacked maps of both predictions. `options` go to `explain`."""
        loaded, both = load(model), [self.clean, self.image]
        predicted = loaded.predict(both, inputs=self.inputs).argmax(1)
        result = explain(loaded, both, classes=predicted, inputs=self.inputs, **options)
        return replace(result, sources=("clean", "attacked")).plot()


class _Canvas(NamedTuple):
    """The photo at the model's scale, and the model's `pixels` with their corner in it."""

    source: str | None
    photo: Image.Image
    pixels: Tensor
    corner: tuple[int, int]

    def showing(self, pixels: Tensor, preprocess: Preprocess) -> Image.Image:
        """With these pixels in the model's view, checked to reach the model unchanged."""
        image = self.photo.copy()
        image.paste(as_image(pixels), self.corner)
        image.info = {}  # No colour profile or transparency key may act on these pixels.
        again, wanted = preprocess.apply(image).input, preprocess.normalise(pixels)
        level = 1 / 255 / max(preprocess.std)
        if again.shape != wanted.shape or (again - wanted).abs().max() > level / 2:
            raise BicamError(
                f"an attack on {self.source or 'this photo'} would not survive being saved: the "
                f"preprocessing ({preprocess}) does more than resize, crop and normalise it"
            )
        return image


def _canvas(source: Photo, preprocess: Preprocess) -> _Canvas:
    if is_model_input(source):
        raise BicamError(
            "an attack takes photos, not a float tensor: it changes 8-bit pixels, and then "
            "preprocesses them. Give a file, a PIL image, or a uint8 array or tensor"
        )
    photo = preprocess.read(source)
    pixels, geometry = preprocess.pixels(photo)
    down, across = pixels.shape[1] / geometry.view.height, pixels.shape[2] / geometry.view.width
    size = round(photo.width * across), round(photo.height * down)
    corner = round(geometry.view.left * across), round(geometry.view.top * down)
    resized = photo.resize(size, Image.Resampling[preprocess.interpolation.upper()])
    name = str(source) if is_path(source) else None
    canvas = _Canvas(name, resized.convert(as_image(pixels).mode), pixels, corner)
    return canvas._replace(photo=canvas.showing(pixels, preprocess))


def perturb(
    model: Model,
    kind: str,
    inputs: Inputs,
    truth: Tensor,
    budget: int,
    steps: int | None,
    seeds: list[int],
) -> Tensor:
    """Attack a batch of bytes. `truth` marks the classes that must not come first."""
    pixels = inputs.pixels
    normalise, steps = model.require_preprocess().normalise, steps or _STEPS.get(kind, 10)
    generators = [torch.Generator().manual_seed(int(seed)) for seed in seeds]
    noise = torch.stack([torch.rand(pixels.shape[1:], generator=g) * 2 - 1 for g in generators])
    with model.frozen(), torch.enable_grad():
        clean, truth = pixels.to(model.device) / 255, truth.to(model.device).clone()
        classify = differentiable(
            lambda images: model(inputs.showing(normalise(images))), model.module
        )
        if kind == "pgd":
            found = attacks.pgd(classify, clean, truth, noise.to(clean.device), budget, steps)
        elif kind == "mi-fgsm":
            found = attacks.mi_fgsm(classify, clean, truth, budget, steps)
        elif kind == "fgsm":
            found = attacks.fgsm(classify, clean, truth, budget)
        elif kind == "cw":
            found = attacks.carlini_wagner(classify, clean, truth, steps)
        else:
            task = model.infer(inputs.showing(normalise(clean))[:1]).readout.task
            found = adaptive(classify, clean, truth, budget, steps, task)
    return (found.detach() * 255).round().byte().cpu()


def attack_each(
    model: Source,
    images: Images,
    kind: str = "pgd",
    *,
    budget: int = 8,
    steps: int | None = None,
    seed: int = 0,
    inputs: Extras | None = None,
    batch_size: int | None = None,
    failures: list[str] | None = None,
) -> Iterator[Attacked]:
    """`attack`, a batch at a time. Unreadable photos are noted in `failures`, if given."""
    check_choice("the attack", kind, KINDS)
    check_count("budget (in levels of 255)", budget)
    if steps is not None:
        check_count("steps", steps)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    entries, loaded = list_images(images), load(model)
    preprocess, extras = loaded.require_preprocess(), read_extras(inputs, len(entries))

    def canvases() -> Iterator[tuple[int, _Canvas]]:
        for number, entry in enumerate(entries):
            with noting(failures):
                yield number, _canvas(entry.image, preprocess)

    def attacked(batch: list[tuple[int, _Canvas]]) -> list[Attacked]:
        pixels = torch.stack([canvas.pixels for _, canvas in batch])
        clean = Inputs(pixels, rows_of(extras, [number for number, _ in batch]))
        before, readout, *_ = loaded.infer(clean.showing(preprocess.normalise(pixels)))
        readout.require_classes("an attack")
        if before.shape[1] == 1:
            raise BicamError("an attack makes another class come first: give two prompts or more")
        if readout.as_it_is:  # An attack takes one output for a binary logit.
            readout = Readout.of(1, MULTI_LABEL, loaded.labels)
        truth = before == before.amax(1, keepdim=True)
        if readout.task != SINGLE_LABEL:
            truth |= readout.predicted(before) & (before > before.amin(1, keepdim=True))
        changed = perturb(loaded, kind, clean, truth, budget, steps, [seed] * len(batch))
        after = loaded.infer(clean.showing(preprocess.normalise(changed))).columns.argmax(1)
        return [
            Attacked(
                canvas.source,
                canvas.photo,
                canvas.showing(changed[i], preprocess),
                readout.names[int(before[i].argmax())],
                readout.names[int(after[i])],
                not truth[i, after[i]],
                clean[[i]].extras,
            )
            for i, (_, canvas) in enumerate(batch)
        ]

    size = batch_size or loaded.batch_size(loaded.blank_input(any_shape=True), 4)
    for results in in_batches(attacked, canvases(), lambda _: size, lambda c: c[1].pixels.shape):
        yield from results


def attack(
    model: Source,
    images: Images,
    kind: str = "pgd",
    *,
    budget: int = 8,
    steps: int | None = None,
    seed: int = 0,
    inputs: Extras | None = None,
    batch_size: int | None = None,
) -> list[Attacked]:
    """Change each photo so that the top class is no longer one that the model predicted.

    Args:
        images: Photos in any form that `explain` takes, but not preprocessed float tensors.
        kind: "pgd", "cw" (Carlini and Wagner, L2), "mi-fgsm", "fgsm", or "adaptive", which
            knows the detector's method but not its seed.
        budget: The most that a pixel may change, in levels of 255. "cw" has no budget.
        steps: By default 10; 50 for "cw" and 30 for "adaptive". "fgsm" takes one.
        inputs: The other arguments of the model's `forward`, with one row per image.
    """
    options: dict[str, Any] = {"inputs": inputs, "batch_size": batch_size}
    return list(attack_each(model, images, kind, budget=budget, steps=steps, seed=seed, **options))
