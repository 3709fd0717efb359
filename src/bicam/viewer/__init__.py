"""The interactive report: one HTML file with every class's map."""

from bicam.viewer.answer import view_answer
from bicam.viewer.page import Report, check_page
from bicam.viewer.report import view

__all__ = ["Report", "check_page", "view", "view_answer"]
