"""The one resumable runner: items in, Parquet shards out, locally or on Ray."""

from bicam.runs.job import Job, storable
from bicam.runs.runner import run
from bicam.runs.shards import read_rows, read_settings, shard_paths

__all__ = ["Job", "read_rows", "read_settings", "run", "shard_paths", "storable"]
