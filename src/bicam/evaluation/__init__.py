"""Which explanation to trust: the metrics, and running them over a dataset."""

from bicam.evaluation.checking import Check, check
from bicam.evaluation.deletion import Faithfulness, faithfulness
from bicam.evaluation.evaluating import evaluate
from bicam.evaluation.regions import localization
from bicam.evaluation.sanity import randomised, similarity
from bicam.evaluation.tables import Evaluation

__all__ = [
    "Check",
    "Evaluation",
    "Faithfulness",
    "check",
    "evaluate",
    "faithfulness",
    "localization",
    "randomised",
    "similarity",
]
