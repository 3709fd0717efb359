"""`explain` and its result."""

from bicam.explanation.explaining import explain, explain_batch, model_structure, traced
from bicam.explanation.question import Question
from bicam.explanation.result import Explanation

__all__ = ["Explanation", "Question", "explain", "explain_batch", "model_structure", "traced"]
