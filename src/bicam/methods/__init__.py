"""One file per method. Each file's `METHOD` is found by its presence here."""

import json
import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from bicam.errors import check_choice
from bicam.methods._method import Method

DEFAULT = "bicam+"

_files = (file.name for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_"))
METHODS: dict[str, Method] = {
    method.name: method for method in (import_module(f"{__name__}.{f}").METHOD for f in _files)
}


def find_method(name: str) -> Method:
    check_choice("method", name, METHODS)
    return METHODS[name]


def parse_method(text: str) -> tuple[str, dict[str, Any]]:
    """A name and its checked settings, from text such as "bicam:layers=4,temperature=1"."""
    name, _, rest = text.partition(":")
    settings = {}
    for setting in filter(None, rest.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        try:
            settings[key] = json.loads(value.lower()) if equals else True
        except ValueError:
            settings[key] = value
    find_method(name).settings(settings)
    return name, settings


def format_method(name: str, settings: Mapping[str, Any]) -> str:
    """The text that `parse_method` reads, with the settings that differ from the defaults."""
    changed = [f"{key}={value}" for key, value in find_method(name).changed(settings).items()]
    return f"{name}:{','.join(changed)}" if changed else name
