"""One thin adapter per model library, and the `Model` that the rest of the package uses."""

from bicam.models.loading import Source, load
from bicam.models.model import Model
from bicam.models.readout import (
    EMBEDDING,
    MULTI_LABEL,
    ONE_OUTPUT,
    REGRESSION,
    SINGLE_LABEL,
    WORDS,
    Reading,
    Readout,
)

__all__ = [
    "EMBEDDING",
    "MULTI_LABEL",
    "ONE_OUTPUT",
    "REGRESSION",
    "SINGLE_LABEL",
    "WORDS",
    "Model",
    "Reading",
    "Readout",
    "Source",
    "load",
]
