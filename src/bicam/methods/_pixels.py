"""Each pixel's own term, for models that gather their evidence where attention cannot show it.

term[p] = (x[p] - the image's mean colour) . g(x)[p], blurred, on a grid of its own
"""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from bicam.images import blurring
from bicam.tracing import Axis, Grid, Structure

CELLS = 28
"""Along the input's shorter side."""
BLUR = 1.5
"""The Gaussian's standard deviation, in cells."""


def hides_evidence(structure: Structure, modules: Iterable[nn.Module]) -> bool:
    """Whether convolutions or class attention spread what a place shows before the head pools."""
    if structure.rows:
        return False
    if structure.has_class_attention:
        return True
    return any(
        isinstance(module, nn.Conv2d)
        and module.in_channels > 4  # Not the one that cuts the image into patches.
        and module.kernel_size > module.stride
        for module in modules
    )


def fine_grid(sides: Sequence[int]) -> Grid:
    pitch = max(1.0, min(sides) / CELLS)
    return Grid(*(Axis(round(side / pitch), 0.0, side / round(side / pitch)) for side in sides))


def pixel_terms(pixels: Tensor, gradient: Tensor, grid: Grid) -> Tensor:
    """`[images, rows, cols]`, not yet blurred."""
    pixels = pixels.detach().float()
    return on_grid((pixels - pixels.mean((2, 3), keepdim=True)) * gradient, grid)


def on_grid(terms: Tensor, grid: Grid) -> Tensor:
    """Terms in the shape of the input, summed over each cell."""
    return Grid.of_pixels(terms.shape[2:]).move(terms.sum(1), grid)


def blurred(maps: Tensor) -> Tensor:
    return blurring.blurred(maps, BLUR, BLUR, fading=True)
