"""The interactive report: one HTML file with every class's map."""

from bicam.viewer.report import Report, view

__all__ = ["Report", "view"]
