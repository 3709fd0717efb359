"""Ending the process without taking torch apart object by object, which takes two seconds."""

import atexit
import gc
import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def exit_after(command: Callable[[], int]) -> NoReturn:
    """Exit with the command's status, once its threads and exit handlers have finished."""
    status: int | None = None

    @atexit.register  # Handlers run last to first, so this follows those of the command.
    def leave() -> None:
        if status is not None:
            with suppress(OSError):  # Python's own exit then reports what cannot be written.
                _flush_open_files()
                os._exit(status)

    status = command()
    raise SystemExit(status)


def _flush_open_files() -> None:
    """The standard streams, and any file that the code of a user's model has left open."""
    for each in gc.get_objects():
        if type(each) in _BUFFERED:
            with suppress(ValueError):  # It is closed, or its buffer was detached.
                each.flush()
