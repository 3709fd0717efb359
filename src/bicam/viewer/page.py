"""One self-contained page, put together from the files in `parts/`."""

import html
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, final

from bicam.errors import check_choice
from bicam.files import PathLike, check_output, save_output

BASE = ("base.css", "dom.js", "address.js")
"""What every page starts with."""
VIEWER = (
    *("viewer.html", "viewer.css", "maps.js", "words.js", "view.js", "figure.js", "patch.js"),
    *("photos.js", "controls.js", "poster.js", "keys.js"),
)
"""A photo with its map. A page adds a way to choose the column, and a script that starts it."""
CLASS_LIST = ("classes.css", "search.js", "classes.js")
"""The usual way to choose the column."""


@final
@dataclass(frozen=True, repr=False)
class Report:
    """A self-contained page. It shows itself in a notebook."""

    html: str
    task: str | None = None

    def save(self, path: PathLike) -> None:
        save_output(path, "report", self.html.encode())

    def _repr_html_(self) -> str:
        return (
            f'<iframe srcdoc="{html.escape(self.html)}" sandbox="allow-scripts allow-downloads" '
            'title="bicam report" style="width:100%;height:680px;border:0"></iframe>'
        )


def check_page(path: PathLike, inputs: Iterable[Any] = ()) -> None:
    check_choice(f"the extension of {path}", Path(path).suffix.lower(), (".html", ".htm"))
    check_output(path, inputs, "report")


def assemble(parts: Sequence[str], data: Mapping[str, Any]) -> str:
    """A page of these markup, style and script files, in order. The scripts share one scope.

    Users' text travels only in `data`, which holds no "<", so none of it can become markup.
    """

    def joined(suffix: str) -> str:
        return "\n".join(_read(name) for name in (*BASE, *parts) if name.endswith(suffix))

    fillings = {
        "STYLE": joined(".css"),
        "BODY": joined(".html"),
        "DATA": json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "SCRIPT": joined(".js"),
    }
    return re.sub(r"/\*([A-Z]+)\*/", lambda gap: fillings[gap[1]], _read("shell.html"))


def _read(name: str) -> str:
    return (files(__package__) / "parts" / name).read_text(encoding="utf-8")
