"""`explain` and its result."""

from bicam.explanation.explaining import model_layout, explain, explain_batch, traced
from bicam.explanation.question import Question
from bicam.explanation.result import Explanation

__all__ = ["Explanation", "Question", "model_layout", "explain", "explain_batch", "traced"]
