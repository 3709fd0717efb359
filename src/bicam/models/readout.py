"""What a model's output columns mean: their names, their probabilities and their rivals."""

from dataclasses import dataclass
from typing import NamedTuple, final

import torch
from torch import Tensor

from bicam.errors import BicamError
from bicam.labels import Labels, labels_for

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single-label", "multi-label", "regression"
EMBEDDING = "embedding"
TASKS = (SINGLE_LABEL, MULTI_LABEL, REGRESSION, EMBEDDING)
"""What a user may state."""
ONE_OUTPUT = "one-output"
"""One number z and no stated task. It is shown as a value, and class 0 still means -z."""
WORDS = "words"
"""The log-probability of each word of a vision-language model's answer, after those before it."""


@final
@dataclass(frozen=True)
class Readout:
    """The meaning of `[images, columns]`. Every rule that depends on the task is here."""

    task: str
    labels: Labels
    as_it_is: bool = False
    """The columns are -z and z, and z is explained whichever is larger."""

    @classmethod
    def of(
        cls, count: int, stated: str | None, names: tuple[str, ...] | None, sigmoid: bool = False
    ) -> Readout:
        """For `count` outputs, the task that the user stated, and whether a sigmoid follows."""
        if stated == EMBEDDING:
            return cls(EMBEDDING, labels_for(("cosine",), 1))
        if stated == REGRESSION:
            numbered = tuple(f"output {index}" for index in range(count))
            unnamed = numbered if count > 1 else ("output",)
            return cls(REGRESSION, labels_for(names or unnamed, count))
        if count > 1:
            task = stated or (MULTI_LABEL if sigmoid else SINGLE_LABEL)
            return cls(task, labels_for(names, count))
        if names and len(names) > 2:
            raise BicamError(f"there are {len(names)} labels, but the model has one output")
        as_it_is = stated is None and len(names or ()) < 2
        if names and len(names) == 1:
            names = (f"not {names[0]}", names[0])
        if as_it_is and not sigmoid:
            return cls(ONE_OUTPUT, labels_for(names or ("negated output", "output"), 2), True)
        return cls(MULTI_LABEL, labels_for(names, 2), as_it_is)

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels.names

    @property
    def has_values(self) -> bool:
        """Whether a column is a quantity, for which zero is a value like any other."""
        return self.task in (REGRESSION, ONE_OUTPUT)

    @property
    def shows_values(self) -> bool:
        """Whether a user is shown a column's own value, and no probability.

        A softmax over one prompt is always 1, and would only mislead.
        """
        is_alone = self.task == SINGLE_LABEL and len(self.names) == 1
        return self.has_values or self.task == EMBEDDING or is_alone

    def columns(self, outputs: Tensor) -> Tensor:
        """A lone logit z is two classes, -z and z."""
        mirrored = outputs.shape[1] < len(self.names)
        return torch.cat([-outputs, outputs], dim=1) if mirrored else outputs

    def probabilities(self, columns: Tensor) -> Tensor:
        """NaN for a regression or a cosine, which have none."""
        if self.task in (REGRESSION, EMBEDDING):
            return torch.full_like(columns, torch.nan)
        if self.task == WORDS:
            return columns.exp()
        return columns.softmax(-1) if self.task == SINGLE_LABEL else columns.sigmoid()

    def shown(self, columns: Tensor) -> Tensor:
        """The number that stands beside each column's name."""
        return columns if self.shows_values else self.probabilities(columns)

    def predicted(self, columns: Tensor) -> Tensor:
        """Which classes the model says are there, as a mask."""
        if self.task == SINGLE_LABEL:
            return torch.zeros_like(columns, dtype=torch.bool).scatter_(-1, _best(columns), True)
        return columns > 0

    def by_default(self, columns: Tensor) -> Tensor:
        """The columns to explain when none is asked for: the best class, or every value."""
        every = torch.arange(columns.shape[1], device=columns.device).expand_as(columns)
        if self.task in (REGRESSION, EMBEDDING):
            return every
        return every[:, 1:] if self.as_it_is else _best(columns)

    def against_rivals(
        self, columns: Tensor, rivals: float, neutral: Tensor | None = None
    ) -> Tensor:
        """Each softmax logit less `rivals` times the logsumexp of the others; at 1, its log-odds.

        Other columns do not compete. Prompts also lose what is left of their `neutral` logit.
        """
        rivals = rivals if self.task == SINGLE_LABEL and columns.shape[1] > 1 else 0.0
        baseline = 0 if neutral is None else (1 - rivals) * neutral
        if not rivals:
            return columns - baseline
        # `log(1 - p)` is accurate for all but the top class, which is summed afresh.
        top = self.predicted(columns)
        but_top = columns.masked_fill(top, -torch.inf).logsumexp(1, keepdim=True)
        log_rest = (-columns.softmax(1).masked_fill(top, 0)).log1p()
        others = torch.where(top, but_top, columns.logsumexp(1, keepdim=True) + log_rest)
        return columns - rivals * others - baseline

    def require_classes(self, what: str) -> None:
        if self.task == REGRESSION:
            raise BicamError(f"{what} needs classes, and a regression has values")
        if self.task == EMBEDDING:
            raise BicamError(f"{what} needs classes, and an embedding has none: use compare")


class Reading(NamedTuple):
    """One call's float32 columns, and their meaning."""

    columns: Tensor
    readout: Readout
    unsquashed: bool
    """Whether the model's own final softmax or sigmoid was looked through."""
    neutral: Tensor | None = None
    """What prompts stand against, `[images, 1]`."""


def _best(columns: Tensor) -> Tensor:
    return columns.argmax(-1, keepdim=True)
