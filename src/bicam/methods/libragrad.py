"""Libra FullGrad+ (Mehri et al., CVPR 2025), under the balanced gradient rules.

map[j] = sum over blocks of input[j] . g(input)[j]  +  sum over biases of bias . g(output)[j]
"""

from collections.abc import Sequence

from torch import Tensor

from bicam.errors import BicamError, check_share
from bicam.methods._method import Method, always
from bicam.tracing import BALANCED, Flow, Plan, Steps, Tracer


def libragrad(tracer: Tracer, *, rivals: float = 0.0) -> Tensor:
    if tracer.structure.convolutions:
        raise BicamError("libragrad is not defined for a model with convolutions among its blocks")
    watcher = Steps(tracer.structure, Plan(flow=Flow.VALUES, rules=BALANCED))
    trace = tracer.run(watcher)
    inputs = [layer.input for layer in trace.layers]
    biased = [(step, step.bias) for step in watcher.steps if step.bias is not None]

    def read(gradients: Sequence[Tensor]) -> Tensor:
        total = trace.token_terms(inputs, gradients[: len(inputs)])
        for (step, bias), gradient in zip(biased, gradients[len(inputs) :], strict=True):
            term = watcher.paint(step, gradient.float() @ bias.float(), trace.grid)
            total = total if term is None else total + term
        return total

    at = inputs + [step.output for step, _ in biased]
    return trace.maps(tracer.scores(trace.logits, rivals), read, at)


METHOD = Method(
    "libragrad", libragrad, signed=True, cost_of=always(memory=8), checks={"rivals": check_share}
)
