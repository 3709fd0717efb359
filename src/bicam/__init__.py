"""See what helps and what hurts a vision transformer's prediction."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicam.errors import BicamError

if TYPE_CHECKING:
    from bicam.explanation import Explanation, explain
    from bicam.images import Preprocess
    from bicam.models import Model, load

__all__ = ["SAMPLE", "BicamError", "Explanation", "Model", "Preprocess", "explain", "load"]

SAMPLE = Path(__file__).with_name("sample.jpg")
"""A cat (by Stefan van der Walt) beside an espresso (by Rachel Michetti), both CC0."""

# Imported on first use, so that `bicam --help` does not wait for torch.
_HOMES = {
    "Explanation": "explanation",
    "Model": "models",
    "Preprocess": "images",
    "explain": "explanation",
    "load": "models",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bicam' has no attribute {name!r}")
    return getattr(import_module(f"bicam.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
