"""See what helps and what hurts a vision transformer's prediction."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicam.errors import BicamError

if TYPE_CHECKING:
    from bicam.adversarial import Detector, attack
    from bicam.asking import ask
    from bicam.auditing import audit
    from bicam.evaluation import check, evaluate, faithfulness, localization, randomised, similarity
    from bicam.explanation import Explanation, compare, explain
    from bicam.images import Preprocess
    from bicam.models import Model, load
    from bicam.scanning import ScanRun, scan
    from bicam.training import train
    from bicam.viewer import view, view_answer

__all__ = [
    "SAMPLE",
    "BicamError",
    "Detector",
    "Explanation",
    "Model",
    "Preprocess",
    "ScanRun",
    "ask",
    "attack",
    "audit",
    "check",
    "compare",
    "evaluate",
    "explain",
    "faithfulness",
    "load",
    "localization",
    "randomised",
    "scan",
    "similarity",
    "train",
    "view",
    "view_answer",
]

SAMPLE = Path(__file__).with_name("sample.jpg")
"""A cat (by Stefan van der Walt) beside an espresso (by Rachel Michetti), both CC0."""

# Imported on first use, so that `bicam --help` does not wait for torch.
_HOMES = {
    "adversarial": ("Detector", "attack"),
    "asking": ("ask",),
    "auditing": ("audit",),
    "evaluation": ("check", "evaluate", "faithfulness", "localization", "randomised", "similarity"),
    "explanation": ("Explanation", "compare", "explain"),
    "images": ("Preprocess",),
    "models": ("Model", "load"),
    "scanning": ("ScanRun", "scan"),
    "training": ("train",),
    "viewer": ("view", "view_answer"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"bicam.{home}"), name)
    raise AttributeError(f"module 'bicam' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
