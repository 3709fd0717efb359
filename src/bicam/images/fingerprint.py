"""Telling whether two pieces of a user's code, with their settings, are the same."""

import hashlib
import io
import pickle
import sys
import uuid
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

LIBRARIES = ("torch", "torchvision", "timm", "transformers")


def tensor_bytes(tensor: Tensor) -> memoryview:
    """For hashing: its values as they are stored, in any dtype and with no needless copy."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


class _Describer(pickle.Pickler):
    """Writes the same bytes in every process, and functions by their content. Never read back."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # No memo, which depends on which equal strings are one object.
        self.met: set[FunctionType] = set()

    def reducer_override(self, value: Any) -> Any:
        parts: Any
        if isinstance(value, Tensor):
            parts = value.shape, hashlib.sha256(tensor_bytes(value)).hexdigest()
        elif isinstance(value, ModuleType):
            parts = value.__name__
        elif isinstance(value, CodeType):
            parts = value.co_code, value.co_consts, value.co_names
        elif isinstance(value, FunctionType):
            parts = self._function(value)
        elif isinstance(value, type) and _is_users(value):
            parts = [self._function(v) for v in vars(value).values() if isinstance(v, FunctionType)]
        else:
            return NotImplemented
        return list, ([parts],)

    def _function(self, function: FunctionType) -> Any:
        if function in self.met or not _is_users(function):
            return function.__qualname__
        self.met.add(function)
        code = function.__code__
        used = [function.__globals__.get(name) for name in _names(code)]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return code, function.__defaults__, function.__kwdefaults__, used, cells


def _names(code: CodeType) -> list[str]:
    """Also those in its comprehensions and inner functions."""
    inner = [part for part in code.co_consts if isinstance(part, CodeType)]
    return [*code.co_names, *(name for part in inner for name in _names(part))]


def _is_users(value: Any) -> bool:
    package = str(value.__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in (*LIBRARIES, "numpy", "PIL")


def fingerprint(source: Any) -> str:
    """What cannot be described equals nothing else, so that no stale result is taken for its."""
    description = io.BytesIO()
    try:
        _Describer(description).dump(source)
    except pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError:
        return uuid.uuid4().hex
    return hashlib.sha256(description.getvalue()).hexdigest()
