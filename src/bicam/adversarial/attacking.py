"""`bicam.attack`: from photos to lossless images that fool the model when read back."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, final

import torch
from PIL import Image
from torch import Tensor

from bicam.adversarial import attacks
from bicam.adversarial.instability import logit_distance, views
from bicam.errors import check_choice, check_count, noting
from bicam.explanation import explain
from bicam.files import PathLike, is_path, write_bytes
from bicam.images import Images, chunks, list_images, read_photo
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

    def resized() -> Iterator[tuple[str | None, Image.Image, Tensor]]:
        for source in sources:
            with noting(failures):
                photo = preprocess.resize(read_photo(source))
                yield str(source) if is_path(source) else None, photo, preprocess.pixels(photo)[0]

    size = loaded.batch_size(loaded.blank_input(any_shape=True), 4)
    for _, alike in groupby(resized(), key=lambda entry: entry[2].shape):
        for batch in chunks(alike, size):
            pixels = torch.stack([entry[2] for entry in batch])
            before = loaded.predict(preprocess.normalise(pixels))
            truth = before == before.amax(1, keepdim=True)
            if loaded.task == MULTI_LABEL:
                truth |= (before > 0) & (before > before.amin(1, keepdim=True))
            changed = perturb(loaded, kind, pixels, truth, budget, steps, [seed] * len(batch))
            after = loaded.predict(preprocess.normalise(changed)).argmax(1).tolist()
            names = loaded.class_names(before.shape[1]).names
            for i, (source, photo, _) in enumerate(batch):
                image = photo.copy()
                image.paste(as_image(changed[i]), preprocess.crop_box(photo.height, photo.width))
                image.info = {}  # No colour profile or transparency key may act on these pixels.
                yield Attacked(
                    source,
                    photo,
                    image,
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
