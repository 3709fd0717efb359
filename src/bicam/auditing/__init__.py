"""Finding what a model relies on, across a dataset. docs/audit.md has the recipe."""

from bicam.auditing.auditor import audit
from bicam.auditing.findings import Audit, Example, Finding

__all__ = ["Audit", "Example", "Finding", "audit"]
