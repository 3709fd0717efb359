"""A Gaussian blur, as one matrix for each axis.

torchvision's reflects the picture at its edges and cuts the Gaussian off, which gives other values.
"""

import torch
from torch import Tensor


def blurred(values: Tensor, down: float, across: float, *, fading: bool = False) -> Tensor:
    """`[..., rows, cols]`, with these standard deviations in cells.

    Near an edge it averages the cells that there are or, with `fading`, takes zeros beyond it.
    """

    def weights(cells: int, deviation: float) -> Tensor:
        at = torch.arange(cells).to(values)
        bell = torch.exp(-0.5 * ((at[:, None] - at) / deviation) ** 2)
        return bell / (bell[cells // 2].sum() if fading else bell.sum(1, keepdim=True))

    rows, cols = values.shape[-2:]
    return weights(rows, down) @ values @ weights(cols, across).T
