"""A scan that also keeps some tokens of each photo, most of them red."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, final

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.auditing.tokens import tokens_during
from bicam.auditing.verdicts import Verdicts
from bicam.explanation import Explanation, Question
from bicam.images import Batch
from bicam.scanning.job import Scanning
from bicam.scanning.sources import values_digest
from bicam.tracing import Grid

VERSION = 2
"""Of the columns `evidence` and `input`."""
RED_SHARE, MOST_RED = 1 / 3, 64
"""Many, since a mark beside an easy object is only faintly red."""
OTHER_SHARE, MOST_OTHERS = 1 / 8, 24
"""A frame or a backdrop spreads its evidence so thinly that none of its cells is among those."""


@final
@dataclass
class Gathering(Scanning):
    verdicts: Verdicts

    schema = Scanning.schema.append(
        pa.field(
            "evidence",
            pa.list_(
                pa.struct(
                    {
                        "class": pa.int32(),
                        "map": Scanning.schema.field("map").type,
                        "grid": pa.list_(pa.int32()),
                        "cells": pa.list_(pa.int32()),
                        "red": pa.int32(),
                        "tokens": pa.binary(),
                    }
                )
            ),
        )
    ).append(pa.field("input", pa.string()))

    def rows(self, batch: Batch, truths: list[Any]) -> list[dict[str, Any]]:
        question = Question(top=self.verdicts.most, beside=truths)
        result, tokens = tokens_during(
            lambda: self.explain(batch, question), self.model, batch.inputs
        )
        redness = _on_grid(result, batch.inputs.pixels.shape[2:], tokens.grid).flatten(2)
        is_called = self.verdicts.margins(result.logits) > 0
        rows = []
        for number, truth in enumerate(truths):
            classes = result.classes[number, : self.verdicts.most].tolist()
            evidence = [
                {"class": index, "map": result.values[number, column].tolist()}
                | _kept(redness[number, column], tokens.values[number])
                for column, index in enumerate(classes)
                if is_called[number, index] and classes.index(index) == column
            ]
            own = {"evidence": evidence, "input": values_digest(batch.items[number].input)}
            rows.append(self.row(result[number], truth) | own)
        return rows


def _on_grid(result: Explanation, shape: Sequence[int], grid: Grid) -> Tensor:
    """The maps of model input of this shape, on the tokens' grid, which may differ from theirs."""
    rows, cols = result.geometry[0].cells(shape, result.values.shape[2:])
    return Grid.of_pixels(shape).move(result.values[..., rows, :][..., cols], grid)


@cache
def _shuffled(cells: int) -> np.ndarray:
    """The same order for every photo."""
    return np.random.RandomState(0).permutation(cells)


def _kept(redness: Tensor, tokens: Tensor) -> dict[str, Any]:
    """A token's length does not matter, so each is stored as bytes that use their whole range."""
    values, reddest = redness.topk(min(math.ceil(len(redness) * RED_SHARE), MOST_RED))
    red = reddest[values > 0].numpy()
    shuffled = _shuffled(len(redness))
    others = shuffled[~np.isin(shuffled, red)]
    cells = np.append(red, others[: min(math.ceil(len(redness) * OTHER_SHARE), MOST_OTHERS)])
    chosen = F.normalize(tokens.flatten(0, 1)[cells.tolist()], p=torch.inf, dim=1)
    content = (chosen * 127).round().char().numpy().tobytes()
    return {"grid": tokens.shape[:2], "cells": cells.tolist(), "red": len(red), "tokens": content}
