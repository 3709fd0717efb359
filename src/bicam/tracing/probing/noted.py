"""What the survey notes of each attention call, and which calls the output needs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from bicam.tracing import graphs
from bicam.tracing.places.grids import TokenMap
from bicam.tracing.places.origins import PICKS_TOKENS
from bicam.tracing.structure import Block


@dataclass
class Call:
    """One attention call. Those from `keys` on are set only if its keys have places."""

    shape: tuple[int, int]
    sees_input: bool
    module: nn.Module
    operands: list[graphs.Node]
    """The graphs behind its values and its weights."""
    result: graphs.Node = None
    misplaced: str | None = None
    """Why its keys, which stem from the image, form no grid."""
    keys: TokenMap | None = None
    """For all of one image's heads, windows and keys, in the model's own order."""
    is_softmax: bool = True
    in_head: bool = False
    """Whether it only pools by learned weights, and so is no site."""
    source: graphs.Node = None
    """The graph behind `V`."""
    leaf: Any = None
    block: Block | None = None
    projection: nn.Module | None = None


def drop_unused(calls: list[Call], output: Tensor) -> None:
    """Keep the backbone's calls, without a decoder or branch that the output does not need."""
    reached, used, unused = set(graphs.walk(output.grad_fn)), [], []
    for call in reversed(calls):
        if call.result not in reached:
            unused.append(call)
            continue
        for operand in call.operands:
            reached |= set(graphs.walk(operand, reached.__contains__))
        if call.keys or call.misplaced:
            used.append(call)
    if any(call.keys for call in used):
        for call in unused:
            call.keys = call.misplaced = None
        behind = {node for operand in used[0].operands for node in graphs.walk(operand)}
        follows = any(call.result in behind for call in used[1:])
        if follows and used[0].misplaced == f"it {PICKS_TOKENS}":
            used[0].misplaced = None  # One last call on chosen tokens is part of the head.
