"""One file per method. Each file's `METHOD` is found by its presence here."""

import pkgutil
from importlib import import_module

from bicam.errors import check_choice
from bicam.methods._method import Method

DEFAULT = "bicam"

_files = (file.name for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_"))
METHODS: dict[str, Method] = {
    method.name: method for method in (import_module(f"{__name__}.{f}").METHOD for f in _files)
}


def find_method(name: str) -> Method:
    check_choice("method", name, METHODS)
    return METHODS[name]
