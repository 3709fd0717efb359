"""ResLRP (arXiv 2609.17152). LRP is reported to be patented.

map[j] = sum over the pixels p of cell j of x[p] . g(x)[p], under ResLRP's rules
"""

from torch import Tensor

from bicam.errors import check_share
from bicam.methods._method import Method, always
from bicam.methods._pixels import on_grid
from bicam.tracing import ResLrpPass, Tracer


def reslrp(tracer: Tracer, *, rivals: float = 0.0) -> Tensor:
    pixels = tracer.inputs.pixels.clone().requires_grad_()
    result = tracer.run(ResLrpPass(tracer.structure), lambda: tracer.forward(pixels))
    values = pixels.detach().float()
    scores = tracer.scores(result.logits, rivals)
    return result.maps(scores, lambda g: on_grid(values * g[0], result.grid), at=[pixels])


METHOD = Method(
    "reslrp", reslrp, signed=True, cost_of=always(memory=8), checks={"rivals": check_share}
)
