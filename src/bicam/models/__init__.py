"""One thin adapter per model library, and the `Model` that the rest of the package uses."""

from bicam.models.adapter import Windows
from bicam.models.loading import Source, load
from bicam.models.model import MULTI_LABEL, SINGLE_LABEL, Model, probabilities

__all__ = ["MULTI_LABEL", "SINGLE_LABEL", "Model", "Source", "Windows", "load", "probabilities"]
