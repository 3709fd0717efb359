"""The tokens that enter the last block's attention, which CDAM and Grad-CAM read.

They are the output of that block's first norm, but are found as the input of its first linear
layer, which also covers blocks that normalise afterwards.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from bicam.errors import BicamError
from bicam.tracing import Flow, PassOptions, StepPass, Tracer

Paint = Callable[[Tensor], Tensor]
"""One value per token, to `[images, rows, cols]`."""


def feature_maps(
    tracer: Tracer, name: str, rivals: float, combine: Callable[[Tensor, Tensor, Paint], Tensor]
) -> Tensor:
    """`combine` makes a map of the tokens and their gradient."""
    needs = f"{name} needs a last block whose attention starts with a linear layer on its tokens"
    sites = tracer.structure.sites
    blocks = [site for site in sites if not site.is_pool] or [*sites]
    steps = StepPass(tracer.structure, PassOptions(flow=Flow.FULL, sites=blocks[-1:]))
    result = tracer.run(steps)
    step = next((step for step in steps.steps if step.in_attention), None)
    if step is None:
        raise BicamError(needs)

    def paint(values: Tensor) -> Tensor:
        if (painted := steps.paint(step, values, result.grid)) is None:
            raise BicamError(needs)
        return painted

    def read(gradients: Sequence[Tensor]) -> Tensor:
        return combine(step.input.detach().float(), gradients[0].float(), paint)

    return result.maps(tracer.scores(result.logits, rivals), read, at=[step.input])
