"""`explain` and its result."""

from bicam.explanation.comparing import compare
from bicam.explanation.explaining import explain, explain_batch, model_structure, traced
from bicam.explanation.question import Question
from bicam.explanation.result import Explanation

__all__ = [
    "Explanation",
    "Question",
    "compare",
    "explain",
    "explain_batch",
    "model_structure",
    "traced",
]
