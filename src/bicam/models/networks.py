"""The small networks that the trained baselines add to a backbone."""

import copy
from typing import final

import torch
from torch import Tensor, nn

from bicam.models.outputs import pick
from bicam.models.registry import call, library_model


def tokens(backbone: nn.Module, inputs: Tensor) -> Tensor:
    library = library_model(backbone)
    assert library is not None
    return library.adapter.tokens(library.model, inputs)


def logits_of(module: nn.Module, inputs: Tensor) -> Tensor:
    return pick(call(module, inputs), None, len(inputs), type(module).__name__)


@final
class TsCam(nn.Module):
    """A 3 x 3 convolution over the patch tokens gives class maps, whose mean is the logit."""

    kind = "tscam"

    def __init__(self, backbone: nn.Module, width: int, classes: int, grid: list[int]) -> None:
        super().__init__()
        self.options = {"width": width, "classes": classes, "grid": grid}
        self.backbone, self.grid = backbone, tuple(grid)
        self.head = nn.Conv2d(width, classes, 3, padding=1)

    def patches(self, inputs: Tensor) -> Tensor:
        patches = tokens(self.backbone, inputs)[:, -self.grid[0] * self.grid[1] :]
        return patches.mT.unflatten(2, self.grid)

    def class_maps(self, inputs: Tensor) -> Tensor:
        return self.head(self.patches(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.class_maps(inputs).mean((2, 3))


@final
class VitShapley(nn.Module):
    """A classifier, its surrogate for partly removed images, and the explainer of the surrogate.

    `empty` holds the surrogate's probabilities with every patch removed, `v(none)`.
    """

    kind = "shapley"
    empty: Tensor

    def __init__(self, backbone: nn.Module, width: int, classes: int, grid: list[int]) -> None:
        super().__init__()
        self.options = {"width": width, "classes": classes, "grid": grid}
        self.backbone, self.grid = backbone, tuple(grid)
        self.surrogate = copy.deepcopy(backbone)
        self.explainer = copy.deepcopy(backbone)
        heads = width // 64 if width % 64 == 0 else 1
        self.block = nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        last = nn.Linear(4 * width, classes)
        nn.init.zeros_(last.weight)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), last)
        self.register_buffer("empty", torch.zeros(classes))

    def forward(self, inputs: Tensor) -> Tensor:
        return logits_of(self.backbone, inputs)

    def surrogate_logits(self, inputs: Tensor) -> Tensor:
        return logits_of(self.surrogate, inputs).float()

    def shapley_values(self, inputs: Tensor, full: Tensor) -> Tensor:
        """`[images, classes, patches]`, shifted to sum to `full - empty`."""
        patches = self.grid[0] * self.grid[1]
        raw = self.mlp(self.block(tokens(self.explainer, inputs)))[:, -patches:].mT.float()
        raw = raw / patches**0.5  # Keeps a sum over half the patches near a probability's range.
        return raw + (full - self.empty - raw.sum(2))[..., None] / patches
