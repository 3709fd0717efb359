"""What is followed while cells are removed: a probability, a logit or a value."""

from dataclasses import dataclass
from typing import final

from torch import Tensor

from bicam.models import REGRESSION, Readout


@final
@dataclass(frozen=True)
class Measures:
    """Of the maps of these `classes`, `[images, classes]`, against any `versus`, `[images]`."""

    readout: Readout
    classes: Tensor
    versus: Tensor | None

    def of(self, columns: Tensor, maps: Tensor) -> dict[str, Tensor]:
        """Each measure of each row of the model's `columns`. The first is the one to show.

        `maps` numbers the map, among all images', that each row is for.
        """
        readout, maps = self.readout, maps.to(columns.device)
        own = self.classes.flatten()[maps, None]
        logit = columns.gather(1, own)
        if self.versus is None:
            chance = readout.probabilities(columns).gather(1, own)
            right = readout.predicted(columns).gather(1, own)
            odds = readout.against_rivals(columns, 1.0).gather(1, own)
        else:
            rivals = self.versus.to(columns.device)[maps // self.classes.shape[1], None]
            logit = logit - columns.gather(1, rivals)
            chance, right, odds = logit.sigmoid(), logit > 0, logit
        found = {"value": logit} if readout.shows_values else {}
        if readout.task != REGRESSION:
            found |= {"probability": chance, "accuracy": right.float()}
            found |= {"log-odds": odds, "logit": logit}
        return {name: measure[:, 0].cpu() for name, measure in found.items()}
