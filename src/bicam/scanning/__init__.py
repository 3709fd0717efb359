"""Explaining a whole dataset into Parquet."""

from bicam.scanning.results import ScanRun
from bicam.scanning.scanner import ScanPlan, plan_scan, scan

__all__ = ["ScanPlan", "ScanRun", "plan_scan", "scan"]
