"""Class-discriminative attention maps (Brocki et al., TMLR 2024).

Per token, activation . gradient at the output of the last block's first norm. That tensor is
found as the input of the block's attention, which also covers blocks that normalise afterwards.
"""

from collections.abc import Sequence

from torch import Tensor

from bicam.errors import BicamError
from bicam.methods._method import Method, always
from bicam.tracing import Flow, Plan, Steps, Tracer

_NEEDS = "cdam needs a last block whose attention starts with a linear layer on its tokens"


def cdam(tracer: Tracer) -> Tensor:
    sites = tracer.structure.sites
    blocks = [site for site in sites if not site.is_pool] or [*sites]
    steps = Steps(tracer.structure, Plan(flow=Flow.FULL, sites=blocks[-1:]))
    trace = tracer.run(steps)
    step = next((step for step in steps.steps if step.in_attention), None)

    def read(gradients: Sequence[Tensor]) -> Tensor:
        assert step is not None
        values = steps.paint(step, (step.input.float() * gradients[0]).sum(-1), trace.grid)
        if values is None:
            raise BicamError(_NEEDS)
        return values

    if step is None:
        raise BicamError(_NEEDS)
    return trace.maps(tracer.scores(trace.logits), read, at=[step.input])


METHOD = Method("cdam", cdam, signed=True, cost_of=always(memory=1))
