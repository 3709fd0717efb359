"""The interactive report: one HTML file with every class's map."""

from bicam.viewer.report import Report, check_page, view

__all__ = ["Report", "check_page", "view"]
