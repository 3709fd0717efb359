"""Copies of an image that show the same things on another placement of the patch grid."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class View(NamedTuple):
    """`right` and `down` are shares of the image's width and height."""

    zoom: float
    degrees: float
    right: float
    down: float
    sampling: str

    def of(self, images: Tensor) -> Tensor:
        """What comes in from beyond the edge is the image's reflection."""
        height, width = images.shape[2:]
        angle = math.radians(self.degrees)
        cos, sin = math.cos(angle) / self.zoom, math.sin(angle) / self.zoom
        # From a place in the view to one in the image, with each axis running from -1 to 1.
        matrix = [
            [cos, -sin * height / width, -2 * self.right],
            [sin * width / height, cos, -2 * self.down],
        ]
        with torch.autocast(images.device.type, enabled=False):
            mapping = torch.tensor([matrix], dtype=torch.float32, device=images.device)
            grid = F.affine_grid(mapping, [1, 1, height, width], align_corners=False)
            grids = grid.expand(len(images), -1, -1, -1)
            return F.grid_sample(images.float(), grids, self.sampling, "reflection", False)


def draw_views(seed: int | str) -> list[View]:
    """Two that zoom and turn a little, and one that moves by about 6 pixels in 224.

    A saved detector keeps only its seed, so the same seed must always give the same views.
    Python promises that of `random()`, on which `uniform` is defined.
    """
    generator = random.Random(str(seed))

    def either_way(low: float, high: float) -> float:
        sign = -1 if generator.random() < 0.5 else 1
        return sign * generator.uniform(low, high)

    def turned(sampling: str) -> View:
        zoom, degrees = generator.uniform(1.05, 1.12), either_way(2, 5)
        return View(zoom, degrees, either_way(0, 0.018), either_way(0, 0.018), sampling)

    moved = View(1, 0, either_way(0.022, 0.036), either_way(0.022, 0.036), "nearest")
    return [turned("bilinear"), turned("nearest"), moved]
