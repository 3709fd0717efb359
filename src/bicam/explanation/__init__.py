"""`explain` and its result."""

from bicam.explanation.explaining import explain, explain_batch, model_layout, traced
from bicam.explanation.question import Question
from bicam.explanation.result import Explanation

__all__ = ["Explanation", "Question", "explain", "explain_batch", "model_layout", "traced"]
