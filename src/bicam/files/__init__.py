"""Reading the text and tables that users save, and writing files without losing any."""

from bicam.files.outputs import (
    check_output,
    mark,
    records_format,
    save_output,
    save_records,
    unused_path,
)
from bicam.files.stored import load_tensors, save_tensors, stamp, unstamp
from bicam.files.text import PathLike, is_path, read_json, read_text, to_json
from bicam.files.writing import PARTIAL, owning, write_bytes, writing

__all__ = [
    "PARTIAL",
    "PathLike",
    "check_output",
    "is_path",
    "load_tensors",
    "mark",
    "owning",
    "read_json",
    "read_text",
    "records_format",
    "save_output",
    "save_records",
    "save_tensors",
    "stamp",
    "to_json",
    "unstamp",
    "unused_path",
    "write_bytes",
    "writing",
]
