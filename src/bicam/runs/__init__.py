"""The one resumable runner: tasks in, Parquet shards out, locally or on Ray."""

from bicam.runs.digests import content_of, digest, method_facts
from bicam.runs.job import PROVENANCE, Job, Task, storable
from bicam.runs.runner import Outcome, outside, run, task_rows
from bicam.runs.shards import find_row, read_rows, read_settings, rows_in_order, shard_paths

__all__ = [
    "PROVENANCE",
    "Job",
    "Outcome",
    "Task",
    "content_of",
    "digest",
    "find_row",
    "method_facts",
    "outside",
    "read_rows",
    "read_settings",
    "rows_in_order",
    "run",
    "shard_paths",
    "storable",
    "task_rows",
]
