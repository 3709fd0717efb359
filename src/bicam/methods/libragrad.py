"""Libra FullGrad+ (Mehri et al., CVPR 2025), under the balanced gradient rules.

map[j] = sum over blocks of input[j] . g(input)[j]  +  sum over biases of bias . g(output)[j]
"""

from collections.abc import Sequence

from torch import Tensor

from bicam.errors import BicamError, check_share
from bicam.methods._method import Method, always
from bicam.tracing import BALANCED, Flow, PassOptions, StepPass, Tracer


def libragrad(tracer: Tracer, *, rivals: float = 0.0) -> Tensor:
    if tracer.structure.convolutions:
        raise BicamError("libragrad is not defined for a model with convolutions among its blocks")
    step_pass = StepPass(tracer.structure, PassOptions(flow=Flow.VALUES, rules=BALANCED))
    result = tracer.run(step_pass)
    inputs = [layer.input for layer in result.layers]
    biased = [(step, step.bias) for step in step_pass.steps if step.bias is not None]

    def read(gradients: Sequence[Tensor]) -> Tensor:
        total = result.token_terms(inputs, gradients[: len(inputs)])
        for (step, bias), gradient in zip(biased, gradients[len(inputs) :], strict=True):
            term = step_pass.paint(step, gradient.float() @ bias.float(), result.grid)
            total = total if term is None else total + term
        return total

    at = inputs + [step.output for step, _ in biased]
    return result.maps(tracer.scores(result.logits, rivals), read, at)


METHOD = Method(
    "libragrad", libragrad, signed=True, cost_of=always(memory=8), checks={"rivals": check_share}
)
