"""Questions about a tensor's autograd graph, which shows how the model computed it."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import Any

from torch import Tensor

Node = Any

_MATRIX_NODES = {"Addmm", "Mm", "Bmm", "Baddbmm", "Mv", "Addmv", "Dot", "Convolution", "Linear"}
_ROOTS = {"Sqrt", "Rsqrt", "Pow"}
_MOVES = {
    *("Expand", "Repeat", "Unsqueeze", "Squeeze", "View", "UnsafeView"),
    *("T", "Transpose", "Permute", "ToCopy", "Clone", "Alias"),
}
_ADJUSTMENTS = {
    *_MOVES,
    *("Slice", "Select"),
    *("Add", "Sub", "Rsub", "Mul", "Div", "Reciprocal", "Mm", "Maximum", "Clamp", "ClampMin"),
}


class Scale(Enum):
    """A factor that a model computes from the very tensor that it then scales."""

    LENGTH = auto()
    """The root of a sum of squares, as in a cosine."""
    SPREAD = auto()
    """The root of a mean of squares, as in LayerNorm and RMSNorm."""
    GATE = auto()
    """A sigmoid or the like, as in QuickGELU."""
    SHARE = auto()
    """A softmax, as in a head that pools by learned weights."""


_SCALES = {
    **dict.fromkeys(("LinalgVectorNorm", "Norm"), Scale.LENGTH),
    **dict.fromkeys(("Std", "StdMean"), Scale.SPREAD),
    **dict.fromkeys(("Sigmoid", "Hardsigmoid", "Tanh", "Erf"), Scale.GATE),
    "Softmax": Scale.SHARE,
}
_UNDER_A_ROOT = {
    **dict.fromkeys(("Sum", "Bmm", "Dot"), Scale.LENGTH),
    **dict.fromkeys(("Mean", "Var", "VarMean"), Scale.SPREAD),
}


def operation(node: Node) -> str:
    return node.name().partition("Backward")[0]


def inputs_of(node: Node) -> list[Node]:
    return [below for below, _ in node.next_functions if below is not None]


def is_product(node: Node) -> bool:
    """A linear layer, a convolution or any other matrix product."""
    return operation(node) in _MATRIX_NODES


def walk(start: Node, stop: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
    """Each node that `start` was computed from, without looking behind those where it stops."""
    seen, waiting = {start}, [start] if start is not None else []
    while waiting:
        yield (node := waiting.pop())
        if not stop(node):
            new = set(inputs_of(node)) - seen
            seen |= new
            waiting += new


def leaves(nodes: Iterable[Node]) -> Iterator[Tensor]:
    """The tensors that the graph starts from, among these nodes."""
    return (node.variable for node in nodes if hasattr(node, "variable"))


def products_behind(start: Node) -> list[Node]:
    """The last matrix products on the way to this node."""
    return list(filter(is_product, walk(start, is_product)))


def takes(start: Node, tensor: Tensor) -> bool:
    """Whether `start` was computed from this tensor's own numbers, in whatever shape."""
    node, output = tensor.grad_fn, tensor.output_nr
    while node is not None and operation(node) in _MOVES:
        node, output = node.next_functions[0]
    return node is not None and any((node, output) in each.next_functions for each in walk(start))


def is_residual(a: Tensor, b: Tensor) -> bool:
    """Whether one term of a sum was computed from the other."""
    return takes(b.grad_fn, a) or takes(a.grad_fn, b)


def multiplies(node: Node) -> bool:
    """Whether this is a product or quotient of two things that both stem from the input."""
    is_kind = is_product(node) or operation(node) in ("Mul", "Div")
    return is_kind and len(inputs_of(node)) > 1


def compares(weights: Node) -> bool:
    """Whether these come from a product of queries and keys that both stem from the input."""
    return any(map(multiplies, products_behind(weights)))


def scale_of(tensor: Tensor) -> Scale | None:
    """Which kind of scale this is, give or take an epsilon, a reshape or a reciprocal."""
    return _scale(tensor.grad_fn, _SCALES, steps=8)


def _scale(node: Node, kinds: dict[str, Scale], steps: int) -> Scale | None:
    if node is None or not steps:
        return None
    name = operation(node)
    if name in kinds:
        return kinds[name]
    if name in _ROOTS:
        kinds = _UNDER_A_ROOT | kinds
    elif name not in _ADJUSTMENTS:
        return None
    found = None
    for below in inputs_of(node):
        if (found := _scale(below, kinds, steps - 1)) is None:
            return None
    return found
