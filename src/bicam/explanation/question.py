"""Which classes to explain, from `target`, `classes`, `top` and `versus`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import torch
from torch import Tensor

from bicam.errors import BicamError, check_count
from bicam.models import Readout


def _plain(value: Any) -> Any:
    """Tensors, arrays and other iterables as lists; one class as itself."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_plain(entry) for entry in value]
    return value


@final
@dataclass(frozen=True)
class Question:
    """`target` and `versus` have one entry per image."""

    target: list[Any] | None = None
    classes: list[Any] | str | None = None
    top: int | None = None
    versus: list[Any] | None = None
    beside: list[int | None] | None = None
    """A class per image to add as a last column, if some image would lack its own."""
    others: Callable[[Tensor], Tensor] | None = None
    """From the images' embeddings, those whose cosines with them are to be explained."""
    with_contrasts: bool = False
    """Whether the classes' maps are followed by as many again: each class versus the first."""

    @classmethod
    def of(cls, images: int, target: Any, classes: Any, top: Any, versus: Any) -> Question:
        if sum(value is not None for value in (target, classes, top)) > 1:
            raise BicamError("give only one of target, classes and top")
        if top is not None:
            check_count("top", top)

        def per_image(name: str, value: Any) -> list[Any] | None:
            if (value := _plain(value)) is None:
                return None
            if not isinstance(value, list):
                return [value] * images
            if len(value) != images:
                raise BicamError(
                    f"{name} has {len(value)} entries for {images} images: give one class, or one "
                    "per image (classes= explains several classes of every image)"
                )
            return value

        if (classes := _plain(classes)) == []:
            raise BicamError("classes is empty")
        if classes is not None and classes != "all" and not isinstance(classes, list):
            classes = [classes]
        return cls(per_image("target", target), classes, top, per_image("versus", versus))

    def about(self, numbers: Sequence[int]) -> Question:
        """The question for these of its images. `[0, 0]` asks the first one's of two."""

        def picked(entries: list[Any] | None) -> list[Any] | None:
            return None if entries is None else [entries[number] for number in numbers]

        target, versus, beside = map(picked, (self.target, self.versus, self.beside))
        return replace(self, target=target, versus=versus, beside=beside)

    def choose(self, logits: Tensor, readout: Readout) -> tuple[Tensor, Tensor | None]:
        def column(entries: list[Any]) -> Tensor:
            return torch.tensor([[readout.labels.find(e)] for e in entries], device=logits.device)

        if self.target is not None:
            chosen = column(self.target)
        elif self.classes == "all":
            chosen = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
        elif isinstance(self.classes, list):
            chosen = column(self.classes).T.expand(len(logits), -1)
        elif self.top is None and self.versus is not None:
            readout.require_classes("versus with no target")
            chosen = logits.scatter(1, column(self.versus), -torch.inf).argmax(1, keepdim=True)
        elif self.top is None:
            chosen = readout.by_default(logits)
        else:
            readout.require_classes("top")
            chosen = logits.topk(min(self.top, logits.shape[1])).indices
        if self.beside and any(entry is not None for entry in self.beside):
            rows = chosen.tolist()
            extra = [
                row[0] if entry is None else entry
                for row, entry in zip(rows, self.beside, strict=True)
            ]
            if any(entry not in row for row, entry in zip(rows, extra, strict=True)):
                chosen = torch.cat([chosen, column(extra)], dim=1)
        return chosen, None if self.versus is None else column(self.versus)
