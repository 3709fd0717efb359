"""The error that a user can act on."""

import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from numbers import Integral, Real
from typing import Any


class BicamError(ValueError):
    """Bad input or an unsupported model. The message names the cause."""


class NotFiniteError(BicamError):
    """NaN or infinity, which one image of a batch may have caused."""


class MixedBatchError(BicamError):
    """These images can be explained, but not in one batch."""


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey and a font cannot draw."""
    unsafe = ("Cc", "Cs")
    return "".join("\ufffd" if unicodedata.category(c) in unsafe else c for c in text)


def first_line(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0]


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it. Apple's GPU and the CPU raise a plain `RuntimeError`."""
    words = ("out of memory", "can't allocate memory", "invalid buffer size")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(word in str(error).lower() for word in words)


@contextmanager
def failing_as(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report another library's error (of any kind, by default) as `what: cause`."""
    kinds = kinds or (Exception,)
    try:
        yield
    except BicamError:
        raise
    except kinds as error:
        if is_out_of_memory(error):
            raise
        raise BicamError(f"{what}: {first_line(error)}") from error


@contextmanager
def noting(failures: list[str] | None) -> Iterator[None]:
    """Add a `BicamError` to the list and go on; with no list, raise it."""
    try:
        yield
    except BicamError as error:
        if failures is None:
            raise
        failures.append(str(error))


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise BicamError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _is_number(value: Any) -> bool:
    """Python's or NumPy's."""
    return isinstance(value, Real) and not isinstance(value, bool)


def check_positive(name: str, value: Any) -> None:
    if not _is_number(value) or not 0 < float(value) < 1e30:
        raise BicamError(f"{name} must be a positive number, not {value!r}")


def check_share(name: str, value: Any) -> None:
    if not _is_number(value) or not 0 <= value <= 1:
        raise BicamError(f"{name} must be a number from 0 to 1, not {value!r}")


def check_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise BicamError(f"{name} must be true or false, not {value!r}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise BicamError(f"{name} must be one of {', '.join(map(str, choices))}; not {value!r}")


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        advice = f'in your clone of bicam, run pip install ".[{extra}]"'
        raise BicamError(f"this needs {module}: {advice}") from error
