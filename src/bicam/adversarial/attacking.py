"""`bicam.attack`: from photos to lossless images that fool the model when read back."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, final

import torch
from PIL import Image
from torch import Tensor

from bicam.adversarial import attacks
from bicam.adversarial.instability import logit_distance, views
from bicam.errors import BicamError, check_choice, check_count, noting
from bicam.explanation import explain
from bicam.files import PathLike, is_path, write_bytes
from bicam.images import Images, Photo, Preprocess, chunks, list_images
from bicam.models import MULTI_LABEL, Model, Source, load
from bicam.tracing import differentiable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = ("pgd", "cw", "mi-fgsm", "adaptive")
_STEPS = {"cw": 50, "adaptive": 30}


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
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

    def save(self, path: PathLike) -> None:
        check_choice(f"the extension of {path}", str(path)[-4:].lower(), [".png"])
        write_bytes(path, png(self.image))

    def plot(self, model: Source, **options: Any) -> "Figure":
        """The clean and the attacked maps of both predictions. `options` go to `explain`."""
        loaded, both = load(model), [self.clean, self.image]
        predicted = explain(loaded, both, method="bicam", layers=1).classes.flatten()
        result = explain(loaded, both, classes=predicted, **options)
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
    pixels: Tensor,
    truth: Tensor,
    budget: int,
    steps: int | None,
    seeds: list[int],
) -> Tensor:
    """Attack a batch of bytes. `truth` marks the classes that must not come first."""
    normalise, steps = model.require_preprocess().normalise, steps or _STEPS.get(kind, 10)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    noise = torch.stack([torch.rand(pixels.shape[1:], generator=g) * 2 - 1 for g in generators])
    with model.frozen(), torch.enable_grad():
        clean, truth = pixels.to(model.device) / 255, truth.to(model.device).clone()
        forward = differentiable(model)

        def classify(images: Tensor) -> Tensor:
            return forward(normalise(images))

        def unnoticed(images: Tensor) -> Tensor:
            """Be wrong in all the detector's views, and make their logits agree."""
            own, *others = (classify(view) for view in (images, *views(images)))
            wrong = sum(attacks.log_odds(z, truth).clamp(min=-4) for z in (own, *others))
            return wrong + sum(logit_distance(own, z, model.task) for z in others)  # type: ignore[return-value]

        if kind == "pgd":
            found = attacks.pgd(classify, clean, truth, noise.to(clean.device), budget, steps)
        elif kind == "mi-fgsm":
            found = attacks.mi_fgsm(classify, clean, truth, budget, steps)
        elif kind == "cw":
            found = attacks.carlini_wagner(classify, clean, truth, steps)
        else:
            stride = 2.5 * budget / steps
            found = attacks.descend(
                unnoticed, clean, clean, budget=budget, steps=steps, stride=stride
            )
    return (found.detach() * 255).round().byte().cpu()


def attack_each(
    model: Source,
    images: Images,
    kind: str = "pgd",
    *,
    budget: int = 8,
    steps: int | None = None,
    seed: int = 0,
    failures: list[str] | None = None,
) -> Iterator[Attacked]:
    """`attack`, a batch at a time. Unreadable photos are noted in `failures`, if given."""
    check_choice("the attack", kind, KINDS)
    check_count("budget (in levels of 255)", budget)
    if steps is not None:
        check_count("steps", steps)
    sources, loaded = list_images(images), load(model)
    preprocess = loaded.require_preprocess()

    def canvases() -> Iterator[_Canvas]:
        for source in sources:
            with noting(failures):
                yield _canvas(source, preprocess)

    size = loaded.batch_size(loaded.blank_input(any_shape=True), 4)
    for _, alike in groupby(canvases(), key=lambda canvas: canvas.pixels.shape):
        for batch in chunks(alike, size):
            pixels = torch.stack([canvas.pixels for canvas in batch])
            before = loaded.predict(preprocess.normalise(pixels))
            truth = before == before.amax(1, keepdim=True)
            if loaded.task == MULTI_LABEL:
                truth |= (before > 0) & (before > before.amin(1, keepdim=True))
            changed = perturb(loaded, kind, pixels, truth, budget, steps, [seed] * len(batch))
            after = loaded.predict(preprocess.normalise(changed)).argmax(1).tolist()
            names = loaded.class_names(before.shape[1]).names
            for i, canvas in enumerate(batch):
                yield Attacked(
                    canvas.source,
                    canvas.photo,
                    canvas.showing(changed[i], preprocess),
                    names[int(before[i].argmax())],
                    names[after[i]],
                    not truth[i, after[i]],
                )


def attack(
    model: Source,
    images: Images,
    kind: str = "pgd",
    *,
    budget: int = 8,
    steps: int | None = None,
    seed: int = 0,
) -> list[Attacked]:
    """Change each photo so that the top class is no longer one that the model predicted.

    Args:
        kind: "pgd", "cw" (Carlini and Wagner, L2), "mi-fgsm", or "adaptive", which knows the
            detector.
        budget: The most that a pixel may change, in levels of 255. "cw" has no budget.
        steps: By default 10; 50 for "cw" and 30 for "adaptive".
    """
    return list(attack_each(model, images, kind, budget=budget, steps=steps, seed=seed))
