"""Printing. Whatever a user named stays plain text."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from bicam.errors import printable


def say(text: object = "") -> None:
    print(printable(str(text)))


def complain(text: object) -> None:
    print(f"bicam: {printable(' '.join(str(text).splitlines()))}", file=sys.stderr)


def say_json(content: Any) -> None:
    print(json.dumps(content, indent=1, default=str))


def say_model(model: Any, as_json: bool = False, task: str | None = None) -> None:
    """`task` is the one that running the model showed."""
    lines = (
        f"model: {model.name} ({task or model.task}, on {model.device})",
        f"preprocessing: {model.preprocess}",
    )
    say_beside(lines, as_json)


def say_reused(amount: str, skipped: Sequence[str], as_json: bool) -> None:
    say_beside([f"reused {amount}"], as_json)
    say_skipped(skipped, as_json)


def say_skipped(skipped: Sequence[str], as_json: bool = False) -> None:
    if skipped:
        lines = [f"skipped {len(skipped)} {'file' if len(skipped) == 1 else 'files'}:"]
        lines += [f"  {entry}" for entry in skipped[:10]]
        if len(skipped) > 10:
            lines.append(f"  and {len(skipped) - 10} more")
        say_beside(lines, as_json)


def say_beside(lines: Iterable[str], as_json: bool) -> None:
    """With JSON output these go to the error stream, so that the JSON stands alone."""
    print(*map(printable, lines), sep="\n", file=sys.stderr if as_json else sys.stdout)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=400).print(table)


def status_after(failures: Iterable[str]) -> int:
    """Name what could not be read. The exit status says whether there was any."""
    failures = list(failures)
    for failure in failures[:20]:
        complain(failure)
    if len(failures) > 20:
        complain(f"and {len(failures) - 20} more")
    return 1 if failures else 0


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, and a line now and then in a log."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, logged = Console(stderr=True), monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=None)

    def update(done: int, total: int, stage: str = title) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total, description=stage)
        if not console.is_terminal and monotonic() - logged > 15:
            print(f"{stage}: {done}/{total}", file=sys.stderr, flush=True)
            logged = monotonic()

    if not console.is_terminal:
        yield update
        return
    with bar:
        yield update
