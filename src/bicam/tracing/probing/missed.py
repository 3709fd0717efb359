"""Attention that the mode did not take for what it is, as the probe's graph shows it.

Each site is a leaf of that graph, and other attention that was noticed has its weights held. So
any softmax that still mixes tokens there would be missing from the map, even one in TorchScript.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.tracing import graphs
from bicam.tracing.functions import KernelMode
from bicam.tracing.graphs import Node
from bicam.tracing.probing.gaps import name_of
from bicam.tracing.probing.noted import Call
from bicam.tracing.probing.survey import Survey

_EXPONENTIALS = {"Softmax", "SafeSoftmax", "Exp"}


def check_all_noticed(survey: Survey, output: Tensor) -> None:
    reached = _reached(survey, output.grad_fn)
    seen = {node: (shape, module) for node, shape, module in survey.softmaxes}
    squares = {(call.shape[1],) * 2 for call in survey.placed}
    for node in [*(node for node in seen if node in reached), *(reached - seen.keys())]:
        shape, module = seen.get(node, ((), None))
        is_square = len(shape) > 2 and shape[-2:] in squares and graphs.operation(node) != "Exp"
        attends = is_square or _is_fused(node) or _mixes(node, reached)
        if (attends or _hides(node, output.device)) and not _is_constant(node):
            raise BicamError(_cause(survey, node, shape, module))
    _check_whole(survey)


def _reached(survey: Survey, output: Node) -> set[Node]:
    """The nodes behind the output, and behind the values of each site that it depends on."""
    reached = set(graphs.walk(output))
    for call in reversed(survey.placed):
        if any(leaf is call.leaf for leaf in graphs.leaves(reached)):
            reached |= set(graphs.walk(call.source, reached.__contains__))
    return reached


def _is_constant(node: Node) -> bool:
    """Whether it stems from weights alone, as text embeddings do that were kept with a graph."""
    return all(isinstance(leaf, nn.Parameter) for leaf in graphs.leaves(graphs.walk(node)))


def _is_fused(node: Node) -> bool:
    """A fused kernel in which the values, and the queries or keys, stem from the image."""
    if not graphs.operation(node).startswith("ScaledDotProduct"):
        return False
    query, key, value = (below is not None for below, _ in node.next_functions[:3])
    return value and (query or key)


def _mixes(node: Node, reached: set[Node]) -> bool:
    """Whether these are weights from queries and keys, which go on to weigh something."""
    if graphs.operation(node) not in _EXPONENTIALS or not graphs.compares(node):
        return False
    return any(graphs.multiplies(later) and node in graphs.walk(later) for later in reached)


class _SoftmaxFinder(KernelMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= "softmax" in str(func) and args[0].ndim > 2
        return func(*args, **(kwargs or {}))


def _hides(node: Node, device: torch.device) -> bool:
    """TorchScript that has run before is one node. Running it backwards shows what it holds."""
    if not graphs.operation(node).endswith("DifferentiableGraph"):
        return False
    seeds = [torch.ones(m.shape, dtype=m.dtype, device=device) for m in node._input_metadata]
    finder = _SoftmaxFinder()
    with torch.no_grad(), finder:
        node(*seeds)
    return finder.found


def _cause(survey: Survey, node: Node, shape: tuple[int, ...], module: nn.Module | None) -> str:
    if module is None:
        scripted = (m for m in survey.modules if isinstance(m, torch.jit.ScriptModule))
        return (
            f"{name_of(survey.model, next(scripted, survey.model.module))} runs attention in "
            "TorchScript or another form that hides it: use the Python code that it was made from"
        )
    if len(shape) == 2:
        cause = "it takes one image at a time, as 2D matrices: keep the axis of the batch"
    elif graphs.operation(node) == "Exp":
        cause = (
            "its exponentials must first be divided by their sum, and then multiplied with the "
            "values (matmul, bmm or einsum)"
        )
    else:
        cause = (
            "its softmax is not followed by a matrix product with the values (matmul, bmm or "
            "einsum)"
        )
    return f"the attention in {name_of(survey.model, module)} is not understood: {cause}"


def _check_whole(survey: Survey) -> None:
    """Calls that share out one layer's queries would each be taken for a layer or a pool."""
    by_values: dict[frozenset[Node], list[Call]] = defaultdict(list)
    for call in survey.placed:
        if call.shape[0] < call.shape[1]:
            by_values[frozenset(graphs.products_behind(call.source))].append(call)
    for first, *rest in by_values.values():
        if rest and sum(call.shape[0] for call in (first, *rest)) == first.shape[1]:
            raise BicamError(
                f"the attention in {name_of(survey.model, first.module)} takes its queries in "
                "chunks, which hides which token each one is: run it on all queries at once"
            )
