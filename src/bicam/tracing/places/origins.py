"""Following, through a pass, which pixels each number stems from.

It works on the few dozen basic operations into which torch breaks up any model, and does not
look at values. So it is exact in any precision, and for any weights.
"""

from collections.abc import Callable
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.tracing.functions import KernelMode
from bicam.tracing.places import boxes
from bicam.tracing.places.boxes import LOST, NOWHERE

_BOXES = "_bicam_boxes"
"""The attribute of each tensor that depends on the inputs, or on chance."""
PICKS_TOKENS = "picks its tokens by their content or at random"
_LEAVES_TORCH = "passes the image through NumPy or a list: do that step before calling the model"
_FEW = 16
"""So many numbers may be a box or a colour, but they are no image."""

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_SHIFTS = {"cat", "roll", "flip", "constant_pad_nd"}
_PICKS = {"index", "index_select", "gather", "scatter", "index_put", "index_copy", "masked_scatter"}
_MOVES = {
    *_SHIFTS,
    *_PICKS,
    *("stack", "repeat", "rot90", "im2col", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("slice_scatter", "select_scatter", "narrow_copy"),
}
_EACH_ALONE = {
    *("_to_copy", "detach", "alias", "expand", "gelu", "hardswish", "_prelu_kernel", "glu"),
    *("native_layer_norm", "native_group_norm", "_fused_rms_norm", "_softmax", "_log_softmax"),
    *("masked_fill", "log_sigmoid_forward", "native_dropout"),
}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_SAMPLERS = {"grid_sampler_2d", "cudnn_grid_sampler"}
_REDUCTIONS = {
    *("sum", "mean", "amax", "amin", "max", "min", "var", "std", "var_mean", "std_mean"),
    *("linalg_vector_norm", "logsumexp"),
}


def boxes_of(tensor: Any) -> Tensor | None:
    return getattr(tensor, _BOXES, None)


def set_boxes(tensor: Tensor, found: Tensor) -> None:
    if found is not NOWHERE and found is not LOST and found.ndim < tensor.ndim:
        found = found[(None,) * (tensor.ndim - found.ndim)]
    setattr(tensor, _BOXES, found)


def _is_known(tensor: Any) -> bool:
    return hasattr(tensor, _BOXES)


def is_placed(tensor: Any) -> bool:
    return boxes_of(tensor) is not None and boxes_of(tensor) is not NOWHERE


def _tensors(values: Any) -> list[Tensor]:
    """Those among a call's arguments or results, which may hold lists."""
    values = values if isinstance(values, list | tuple) else [values]
    flat = (x for value in values for x in (value if isinstance(value, list) else [value]))
    return [x for x in flat if isinstance(x, Tensor)]


@final
class Origins(KernelMode):
    """Under it, each result of an operation gets the boxes that `boxes_of` reads."""

    def __init__(self, on_read: Callable[[], None]) -> None:
        """`on_read` is called when Python gets a value that stems from the inputs."""
        super().__init__()
        self._on_read = on_read
        self._exported = False
        self.paused = False
        self.busy = False
        """Inside an operation, where TorchScript lets a function mode see this mode's own work."""
        self.lost_at = ""
        """What the model last did that could not be followed."""
        self.seen: Tensor | None = None
        """The boxes that the first convolution or linear layer took in."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.busy = True
        try:
            result = func(*args, **(kwargs or {}))
            if self.paused:
                return result
            if outputs := _tensors(result):
                self._note(func, args, outputs)
            elif torch.Tag.data_dependent_output in func.tags and any(map(_is_known, args)):
                self._on_read()
            return result
        finally:
            self.busy = False

    def note_export(self, tensor: Tensor) -> None:
        """It becomes an array or a list, which is no operation of torch's."""
        if _is_known(tensor):
            self._on_read()
        self._exported |= is_placed(tensor) and tensor.numel() > _FEW

    def _note(self, func: Any, args: Any, outputs: list[Tensor]) -> None:
        name = func.overloadpacket.__name__.removesuffix("_")
        name = "convolution" if name == "_convolution" else name  # As TorchScript calls it.
        if name == "lift_fresh" and self._exported and outputs[0].numel() > _FEW:
            set_boxes(outputs[0], *self._lose(_LEAVES_TORCH, outputs))
            return
        known = list(filter(_is_known, _tensors(args)))
        if torch.Tag.nondeterministic_seeded not in func.tags and (
            not known or name.endswith("_like") or name.startswith("new_")
        ):
            return
        found = self._follow(func, name, args, outputs) if any(map(is_placed, known)) else []
        for number, output in enumerate(outputs):
            new = found[number] if number < len(found) else NOWHERE
            if args and output is args[0] and output._base is not None:
                _write_through(output, new)
            set_boxes(output, new)

    def _follow(self, func: Any, name: str, args: Any, outputs: list[Tensor]) -> list[Tensor]:
        """The boxes of the first outputs."""
        x, shape = args[0], outputs[0].shape
        own = boxes_of(x)
        if name == "copy":
            return [boxes_of(args[1]) if is_placed(args[1]) else NOWHERE]  # type: ignore[list-item]
        if torch.Tag.pointwise in func.tags or name in _EACH_ALONE or "batch_norm" in name:
            return [_meet_all(_tensors(args))]
        if name in _PRODUCTS:
            if self.seen is None:
                self.seen = next(boxes_of(operand) for operand in args[::-1] if is_placed(operand))
            return [_product(*args)]
        if own is LOST:
            return [LOST] * len(outputs)
        if name == "linear" and own is not None and not is_placed(args[1]):  # MPS keeps it whole.
            self.seen = own if self.seen is None else self.seen
            return [_product(*args[2:], x, args[1])]
        if name == "index_put" and args[2].numel() == 1 and own is not None:
            return [own]  # As in `x[x < 0] = 0`, which moves nothing.
        if name in ("index", "embedding") and own is None:
            indices = args[1] if name == "index" else [args[1]]
            if all(index is not None and index.dtype != torch.bool for index in indices):
                return [_looked_up(indices, x.ndim - len(indices))]
        if name in _PICKS and any(
            _is_known(index) for index in _tensors(args) if not index.is_floating_point()
        ):
            cause = "picks pixels by their values" if self.seen is None else PICKS_TOKENS
            return self._lose(cause, outputs)
        if name in _MOVES or (func.is_view and name not in _RESHAPES | {"as_strided"}):
            return _move(func, name, args, shape)
        if own is None or own is NOWHERE:
            return self._lose(f"uses {name}", outputs)
        if name in _RESHAPES:
            return [boxes.compact(boxes.reshape(own, x.shape, shape))]
        if name in _REDUCTIONS:
            return [_reduce(own, name, args, len(shape))] * len(outputs)
        if name.startswith(("reflection_pad", "replication_pad")):
            return [boxes.compact(F.pad(own.expand(x.shape), args[1]))]
        if name in _SAMPLERS:
            if _is_known(args[1]):
                return self._lose("warps the image by its content or at random", outputs)
            return [_sampled(own, x.shape, args[1], *args[3:5])]
        if "upsample" in name or "adaptive" in name:
            return [_resized(own, shape)]
        if name == "convolution":
            return [self._convolution(boxes.union(own, [1]), shape, *args[1:7])]
        if name in ("avg_pool2d", "max_pool2d", "max_pool2d_with_indices"):
            return [self._pool(own, shape, *args[1:4])]
        return self._lose(f"uses {name}", outputs)

    def _convolution(
        self,
        own: Tensor,
        shape: torch.Size,
        weight: Tensor,
        bias: Tensor | None,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        transposed: bool,
    ) -> Tensor:
        if transposed:
            return _resized(own, shape)
        spans = _per_axis(len(shape) - 2, weight.shape[2:], dilation)
        kernel = [(size - 1) * step + 1 for size, step in spans]
        return self._slide(own, shape, kernel, stride, padding)

    def _pool(
        self, own: Tensor, shape: torch.Size, size: Any, stride: Any = None, padding: Any = None
    ) -> Tensor:
        kernel = [each for (each,) in _per_axis(2, size)]
        return self._slide(own, shape, kernel, stride or kernel, padding or [0])

    def _lose(self, cause: str, outputs: list[Tensor]) -> list[Tensor]:
        self.lost_at = cause
        return [LOST] * len(outputs)

    def _slide(self, own: Tensor, shape: Any, kernel: Any, strides: Any, paddings: Any) -> Tensor:
        seen = own
        for axis, window in enumerate(
            _per_axis(len(kernel), kernel, strides, paddings), -len(kernel)
        ):
            own = boxes.slide(own, axis, shape[axis], *window)
            seen = boxes.covered(seen, axis, shape[axis], *window)
        self.seen = seen if self.seen is None else self.seen
        return own


def _per_axis(axes: int, *settings: Any) -> list[tuple[int, ...]]:
    """One number stands for every axis."""
    return list(zip(*(list(s) * axes if len(s) == 1 else s for s in settings), strict=True))


def _resized(own: Tensor, shape: torch.Size) -> Tensor:
    for axis in range(2, len(shape)):
        own = boxes.resize(own, axis, shape[axis])
    return own


def _meet_all(operands: list[Tensor]) -> Tensor:
    first, *rest = [getattr(x, _BOXES) for x in operands if is_placed(x)] or [NOWHERE]
    for other in rest:
        first = other if first is LOST else boxes.meet(first, other)
    return first


def _product(*args: Tensor) -> Tensor:
    """A row of `a` or a column of `b` is pooled. Scores, where both have places, have none."""
    *added, a, b = args
    if is_placed(a) == is_placed(b):
        return _meet_all(added)
    own, axis = (getattr(a, _BOXES), -1) if is_placed(a) else (getattr(b, _BOXES), -2)
    pooled = own if own is LOST else boxes.union(own, [axis])
    return boxes.meet(getattr(added[0], _BOXES), pooled) if any(map(is_placed, added)) else pooled


def _looked_up(indices: list[Tensor], more_axes: int) -> Tensor:
    """An entry of a fixed table lies where the number that chose it does."""
    found = _meet_all(indices)
    return found if found is LOST else found[(..., *[None] * more_axes)]


def _sampled(
    own: Tensor, shape: Any, grid: Tensor, padding: int = 0, corners: bool = True
) -> Tensor:
    """Each sample has the box of the nearest pixel. The defaults are those of cuDNN's kernel."""
    parts = torch.view_as_real(boxes.union(own, [1]).expand(shape[0], 1, *shape[2:]))
    parts, nearest = parts[:, 0].movedim(-1, 1), 1
    sampled = torch.grid_sampler(parts, grid.cpu().to(parts.dtype), nearest, padding, corners)
    return torch.complex(*sampled.split(1, dim=1))


def _reduce(own: Tensor, name: str, args: Any, rank: int) -> Tensor:
    position = 2 if name == "linalg_vector_norm" else 1
    given = args[position] if len(args) > position else None
    axes = [given] if isinstance(given, int) else list(given or range(own.ndim))
    pooled = boxes.union(own, axes)
    return pooled if rank == own.ndim else pooled.squeeze(axes)


def _move(func: Any, name: str, args: Any, shape: torch.Size) -> list[Tensor]:
    """Run the operation itself on the boxes, with no box for what does not stem from the image."""
    floats = [x for x in _tensors(args) if x.is_floating_point() or is_placed(x)]
    known = [getattr(x, _BOXES) for x in floats if is_placed(x)]
    dtype = torch.complex128 if any(b.dtype == torch.complex128 for b in known) else NOWHERE.dtype
    keeps_channels = name in _SHIFTS and all(x.shape[-1:] == shape[-1:] for x in floats)
    thin = keeps_channels and all(b.shape[-1:] == (1,) for b in known)

    def swapped(arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return 0.0 if isinstance(arg, float) else arg
        if not any(arg is x for x in floats):
            return arg.cpu()
        own = getattr(arg, _BOXES, NOWHERE).to(dtype)
        spread = own.expand(*arg.shape[:-1], 1) if thin else own.expand(arg.shape)
        return spread if func.is_view else spread.clone()

    # If `swapped` called itself, it would hold these tensors until the garbage collector ran.
    used = args[:2] if name == "constant_pad_nd" else args
    moved = func(*([*map(swapped, x)] if isinstance(x, list) else swapped(x) for x in used))
    return [boxes.compact(x) for x in _tensors(moved)]


def _write_through(view: Tensor, new: Tensor) -> None:
    """An operation in place on a view also changes the tensor that it is a view of."""
    base = view._base
    assert base is not None
    if new is getattr(view, _BOXES, NOWHERE):
        return
    whole = torch.empty_strided(base.shape, base.stride(), dtype=torch.complex128)
    whole.copy_(getattr(base, _BOXES, NOWHERE))
    offset = view.storage_offset() - base.storage_offset()
    whole.as_strided(view.shape, view.stride(), offset).copy_(new)
    set_boxes(base, boxes.compact(whole))
