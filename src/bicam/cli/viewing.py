"""`bicam view`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bicam import SAMPLE
from bicam.cli.explaining import PhotosOrSample
from bicam.cli.options import BatchSize, ModelFlags, OneMethod, with_model
from bicam.cli.output import progress_bar, say, say_model, say_skipped, status_after
from bicam.files import unused_path


@with_model
def view(
    flags: ModelFlags,
    images: PhotosOrSample = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The HTML file. [default: report.html]")
    ] = None,
    top: Annotated[
        int | None, Option(min=1, help="Keep the k most likely classes. [default: all that fit]")
    ] = None,
    method: OneMethod = "bicam+",
    batch_size: BatchSize = None,
) -> int:
    """Write an interactive report of every class's map."""
    from bicam.images import list_images
    from bicam.viewer import check_page, view

    skipped: list[str] = []
    paths = list_images(images or [SAMPLE], skipped)
    output = output or unused_path(Path(), "report", ".html")
    check_page(output)
    model = flags.load()
    failures: list[str] = []
    try:
        with progress_bar("explaining") as progress:
            report = view(
                model,
                paths,
                output,
                method=method,
                top=top,
                batch_size=batch_size,
                progress=progress,
                failures=failures,
            )
    finally:
        status = status_after(failures)
    say_model(model, task=report.task)
    say_skipped(skipped)
    say(f"wrote {output}")
    return status
