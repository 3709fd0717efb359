"""The `bicam` command: argument parsing and printing only. torch is imported on demand."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from bicam.cli import adversarial, asking, auditing, comparing, datasets, explaining, viewing
from bicam.cli.leaving import exit_after
from bicam.cli.output import complain, say
from bicam.errors import BicamError, first_line, is_out_of_memory

_STYLE: dict[str, Any] = {
    "add_completion": False,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
}


def _say_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"bicam {version('bicam-vit')}")
        raise typer.Exit


def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def build() -> typer.Typer:
    app = typer.Typer(
        help="See what helps and what hurts a vision transformer's prediction.",
        callback=_before_any_command,
        context_settings={"help_option_names": ["-h", "--help"]},
        **_STYLE,
    )
    for command in (
        explaining.explain,
        viewing.view,
        comparing.compare,
        asking.ask,
        auditing.audit,
        datasets.scan,
        datasets.evaluate,
        datasets.train,
        adversarial.attack,
    ):
        app.command()(command)
    detect = typer.Typer(help="Screen images for adversarial changes.", **_STYLE)
    for command in (adversarial.fit, adversarial.score, adversarial.benchmark):
        detect.command()(command)
    app.add_typer(detect, name="detect")
    return app


def run(arguments: Sequence[str]) -> int:
    """Run one command line and give its exit status."""
    words = list(arguments) or ["--help"]
    for at, word in enumerate(words):  # The parser has no options whose value is optional.
        if word == "--ray" and (at + 1 == len(words) or words[at + 1].startswith("-")):
            words[at] = "--ray=local"
    try:
        return build()(words, prog_name="bicam", standalone_mode=False) or 0
    except (BicamError, OSError) as error:
        complain(str(error) or first_line(error))
        return 1
    except Exception as error:
        if is_out_of_memory(error):
            complain(f"{first_line(error)} (try --dtype bfloat16, or --device cpu)")
            return 1
        if not hasattr(error, "format_message"):
            raise
        complain(f"{error.format_message()} (see --help)")
        return 2


def main() -> None:
    gc.set_threshold(200_000)  # Importing the model libraries makes millions of lasting objects.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("timm").setLevel(logging.ERROR)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.path.append(os.getcwd())  # For `-m package.module:factory`.
    exit_after(lambda: run(sys.argv[1:]))
