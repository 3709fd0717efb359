"""Explaining a whole dataset into Parquet."""

from bicam.scanning.results import ScanRun
from bicam.scanning.scanner import scan

__all__ = ["ScanRun", "scan"]
