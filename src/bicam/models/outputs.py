"""From whatever `forward` returns to one row of numbers per image."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from bicam.errors import BicamError, failing_as

Output = str | int | Callable[[Any], Tensor]
"""A key or an index of what `forward` returns, or a function of it."""


def pick(returned: Any, output: Output | None, images: int, model: str) -> Tensor:
    """`[images, outputs]`: what `output` picks or, with none, the obvious logits."""
    if callable(output):
        with failing_as(f"the output function failed on {_contents(returned)}"):
            chosen = output(returned)
    elif isinstance(returned, Tensor):
        chosen = returned if output is None else _column(returned, output, model)
    elif output is None:
        chosen = _obvious(returned, images, model)
    else:
        chosen = _entry(returned, output, model)
    if not _is_table(chosen, images):
        raise BicamError(
            f"{model} gives {_contents(chosen)} for {images} images, and not one row of numbers "
            "each. A backbone with no classification head needs one (`bicam train head`); "
            "output= takes a function that reduces a larger output"
        )
    return chosen.reshape(images, -1)


def _is_table(value: Any, images: int) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    if images == 1 and value.ndim < 2:  # `squeeze` took the batch axis too.
        return True
    return value.shape[:1] == (images,) and sum(side > 1 for side in value.shape[1:]) <= 1


def _entries(returned: Any) -> dict[Any, Any]:
    """The parts of a container by name, or else by position."""
    if isinstance(returned, Mapping):
        return dict(returned)
    if hasattr(returned, "_asdict"):
        return returned._asdict()
    if isinstance(returned, tuple | list):
        return dict(enumerate(returned))
    if dataclasses.is_dataclass(returned):
        return {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    return dict(getattr(returned, "__dict__", {}))


def _contents(returned: Any) -> str:
    if isinstance(returned, Tensor):
        kind = "" if returned.is_floating_point() else f" of {returned.dtype}"
        return f"{list(returned.shape)}{kind}"
    parts = (
        f"{key!r}: {_contents(part) if isinstance(part, Tensor) else type(part).__name__}"
        for key, part in _entries(returned).items()
    )
    return f"{type(returned).__name__}({', '.join(parts)})"


def _obvious(returned: Any, images: int, model: str) -> Any:
    """An entry named logits, or the only one that could be them and is not named a feature."""
    entries = _entries(returned)
    if "logits" in entries:
        return entries["logits"]
    # A loss has no axis, and so is no candidate even for one image.
    tables = [key for key, part in entries.items() if _is_table(part, images) and part.ndim]
    if len(tables) == 1 and not str(tables[0]).endswith(("embeds", "pooler_output")):
        return entries[tables[0]]
    raise BicamError(
        f"{model} returns {_contents(returned)}, with no obvious logits: choose one by giving "
        "load() an output (or --output-key), which may be a key, an index or a function"
    )


def _entry(returned: Any, output: str | int, model: str) -> Any:
    entries = _entries(returned)
    if output in entries:
        return entries[output]
    if isinstance(output, int) and -len(entries) <= output < len(entries):
        return list(entries.values())[output]
    raise BicamError(f"{model} returns {_contents(returned)}, which has no output {output!r}")


def _column(returned: Tensor, output: str | int, model: str) -> Tensor:
    count = returned.shape[-1] if returned.ndim == 2 else 0
    if not isinstance(output, int) or not -count <= output < count:
        raise BicamError(
            f"{model} returns one tensor, {_contents(returned)}, which has no output {output!r}"
        )
    return returned[:, output]
