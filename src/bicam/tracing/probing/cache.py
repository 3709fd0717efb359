"""What the probe found for a model, kept until the model is changed."""

from argparse import Namespace
from collections.abc import Callable, Hashable
from enum import Enum
from numbers import Number
from types import SimpleNamespace
from typing import Any, final

from torch import nn

Settings = dict[tuple[int, str], Any]

_MOST_REMEMBERED = 64
_MOST_ENTRIES = 100
"""A larger mapping is data, such as class names, and not a configuration."""
_PLAIN = {str, bool, int, float}
_OF_TORCH = frozenset(vars(nn.Module()))


@final
class ProbeCache[Found]:
    """One model's. It is emptied when a module, a hook or a plain attribute has changed."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Found] = {}
        self._signature: tuple[list[int], Settings] | None = None
        self._restless: set[tuple[int, str]] = set()
        """Attributes that the model's own forward changes, such as a counter."""

    def __contains__(self, key: Hashable) -> bool:
        return key in self._found

    def forget_if_changed(self, modules: list[nn.Module]) -> None:
        signature = self._signature_of(modules)
        if signature != self._signature:
            self._found, self._signature = {}, signature

    def get(self, key: Hashable, modules: list[nn.Module], find: Callable[[], Found]) -> Found:
        if key not in self._found:
            if len(self._found) >= _MOST_REMEMBERED:
                del self._found[next(iter(self._found))]
            before = _settings(modules)
            self._found[key] = find()
            after = _settings(modules)
            self._restless |= {name for name in before if before[name] != after.get(name)}
            self._signature = self._signature_of(modules)
        return self._found[key]

    def _signature_of(self, modules: list[nn.Module]) -> tuple[list[int], Settings]:
        hooks = [hook for m in modules for hook in (*m._forward_hooks, *m._forward_pre_hooks)]
        settings = _settings(modules)
        for name in self._restless:
            settings.pop(name, None)
        return [*map(id, modules), *hooks], settings


def _settings(modules: list[nn.Module]) -> Settings:
    """Switches such as timm's `global_pool`, a crop's corner, or an instance's own `forward`."""
    settings = {}
    for number, module in enumerate(modules):
        attributes = vars(module)
        for name in attributes.keys() - _OF_TORCH:
            value = attributes[name]
            if type(value) in _PLAIN or (value := _setting(value)) is not None:
                settings[number, name] = value
    return settings


def _setting(value: Any, depth: int = 4) -> Any:
    """A copy to compare, which does not keep the model alive. None for what is not a setting."""
    if not depth:  # A container may hold itself.
        return None
    if isinstance(value, tuple | list):
        return [entry if type(entry) in _PLAIN else _setting(entry, depth - 1) for entry in value]
    if isinstance(value, dict | Namespace | SimpleNamespace):
        entries = value if isinstance(value, dict) else vars(value)
        return _setting([*entries.values()], depth) if len(entries) <= _MOST_ENTRIES else None
    if isinstance(value, str | Number | Enum):
        return value
    if isinstance(value, slice):
        return _setting([value.start, value.stop, value.step])
    if callable(value):
        function = getattr(value, "__func__", value)
        return id(function), getattr(function, "__code__", None)
    return None
