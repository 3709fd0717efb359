"""Digests of what a result was made from."""

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from bicam.errors import BicamError, check_positive, check_share, failing_as
from bicam.files import PathLike, to_json
from bicam.methods import find_method

TICK_NS = 2 * 10**9
"""The coarsest clock of a file system, FAT's."""


def digest(*facts: Any) -> str:
    """Of JSON values."""
    return hashlib.sha256(to_json(facts).encode()).hexdigest()[:32]


def method_facts(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """What a method's maps depend on, however its settings were spelled."""
    method = find_method(name)
    settings = method.settings(given)
    for key, check in method.checks.items():
        if check in (check_positive, check_share) and settings[key] is not None:
            settings[key] = float(settings[key])  # JSON tells 2 from 2.0.
    return {"method": name, "method_version": method.version, "settings": settings}


def content_of(files: Sequence[PathLike]) -> str:
    """The files' SHA-256 digests, with spaces between them."""
    digests = []
    for path in files:
        with failing_as(f"cannot read {path}", OSError):
            if os.path.exists(path) and not os.path.isfile(path):  # A pipe may never end.
                raise BicamError(f"cannot read {path}: it is not a regular file")
            with open(path, "rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)


def stat_digest(files: Sequence[PathLike]) -> str | None:
    """A quick token that holds only as long as the files' content does.

    An edit can keep a file's size and put its mtime back, but not its ctime. There is no token
    for a file that changed within the last tick, as a second edit could get the same times.
    """
    now, parts = time.time_ns(), []
    for path in files:
        try:
            found = os.stat(path)
        except OSError:
            return None
        if abs(now - found.st_ctime_ns) < TICK_NS or abs(now - found.st_mtime_ns) < TICK_NS:
            return None
        parts.append(
            f"{path} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
        )
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:32]
