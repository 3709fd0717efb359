"""Class-discriminative attention maps (Brocki et al., TMLR 2024).

Per token, activation . gradient at the output of the last block's first norm. That tensor is
found as the input of the block's attention, which also covers blocks that normalise afterwards.
"""

from collections.abc import Sequence

from torch import Tensor

from bicam.methods._method import Method
from bicam.tracing import Flow, Plan, Pooling, Steps, Tracer


def cdam(tracer: Tracer) -> Tensor:
    last = tracer.layout.depth - 1 - (tracer.layout.pooling is Pooling.ATTENTION)
    watcher = Steps(Plan(flow=Flow.FULL, first=last))
    trace = tracer.run(watcher)
    tokens = next(step.input for step in watcher.steps if step.linear)

    def read(gradients: Sequence[Tensor]) -> Tensor:
        return trace.layers[0].place.paint((tokens.float() * gradients[0]).sum(-1))

    return trace.maps(tracer.scores(trace.logits), read, at=[tokens])


METHOD = Method("cdam", cdam, signed=True, memory=1)
