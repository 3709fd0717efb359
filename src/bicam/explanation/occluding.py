"""Running the real model on images with parts taken away."""

from collections.abc import Iterable
from typing import NamedTuple, final

import torch
from torch import Tensor

from bicam.batching import in_batches
from bicam.errors import check_choice
from bicam.images import Inputs
from bicam.images.blurring import blurred
from bicam.models import Model

FILLS = ("zero", "black", "blur")


class Occlusion(NamedTuple):
    image: int
    kept: Tensor
    """`[H, W]`, true where the image stays."""


@final
class Occluder:
    """Masks in, the model's columns out, for one batch of images.

    What is taken away becomes "zero" (after normalisation), "black", or a "blur" of the image.
    """

    def __init__(self, model: Model, inputs: Inputs, fill: str, batch_size: int | None) -> None:
        check_choice("fill", fill, FILLS)
        self.model, self.inputs = model, inputs.to(model.device)
        pixels = self.inputs.pixels
        self._batch_size = batch_size or model.batch_size(pixels[0])
        if fill == "blur":
            height, width = pixels.shape[2:]
            self._blank = blurred(pixels.float(), height / 20, width / 20).to(pixels.dtype)
        else:
            blank = torch.zeros_like(pixels[:1])
            blank = model.require_preprocess().normalise(blank) if fill == "black" else blank
            self._blank = blank.expand_as(pixels)

    def columns(self, occlusions: Iterable[Occlusion]) -> Iterable[Tensor]:
        """`[occlusions, columns]`, a batch at a time."""

        def run(some: list[Occlusion]) -> Tensor:
            images = [occlusion.image for occlusion in some]
            kept = torch.stack([occlusion.kept for occlusion in some])[:, None]
            inputs = self.inputs[images]
            pixels = torch.where(kept.to(inputs.pixels.device), inputs.pixels, self._blank[images])
            return self.model.infer(inputs.showing(pixels)).columns

        return in_batches(run, occlusions, lambda _: self._batch_size)

    def with_nothing(self) -> Tensor:
        """The columns of each image with everything taken away. Equal blanks run once."""
        nothing = torch.zeros(self.inputs.pixels.shape[2:], dtype=torch.bool)
        are_equal = self._blank.stride(0) == 0 and not self.inputs.extras
        images = range(1 if are_equal else len(self.inputs))
        found = torch.cat(list(self.columns(Occlusion(image, nothing) for image in images)))
        return found.expand(len(self.inputs), -1)
