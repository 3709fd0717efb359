"""`bicam compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bicam.cli.options import AsJson, BatchSize, ModelFlags, OneMethod, with_model
from bicam.cli.output import progress_bar, say, say_json, say_model, say_skipped, status_after
from bicam.files import check_output, unused_path


@with_model
def compare(
    flags: ModelFlags,
    query: Annotated[Path, Argument(help="One photo.")],
    matches: Annotated[list[Path], Argument(metavar="MATCH...", help="Files or folders.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A figure of the first six pairs, or a .safetensors file of all. "
            "[default: QUERY-bicam.png]",
        ),
    ] = None,
    method: OneMethod = "bicam+",
    batch_size: BatchSize = None,
    as_json: AsJson = False,
) -> int:
    """Draw, on both photos, what makes two photos alike (red) and unlike (blue)."""
    from bicam.drawing import figure_format, save_figure
    from bicam.explanation.comparing import check_encoder, compare
    from bicam.images import list_images
    from bicam.methods import parse_method

    name, settings = parse_method(method)
    skipped: list[str] = []
    entries = list_images(matches, skipped)
    output = output or unused_path(Path(), f"{query.stem[:80]}-bicam", ".png")
    if not (saving := output.suffix.lower() == ".safetensors"):
        figure_format(output)
    read = [query, flags.weights, *(entry.image for entry in entries)]
    check_output(output, read, "explanation" if saving else "figure")
    model = replace(flags, task="embedding").load()
    if flags.task != "embedding":
        check_encoder(model)
    failures: list[str] = []
    try:
        with progress_bar("comparing") as progress:
            settings |= {"batch_size": batch_size, "progress": progress, "failures": failures}
            result = compare(model, query, entries, method=name, **settings)
    finally:
        status = status_after(failures)
    if saving:
        result.save(output)
    else:
        save_figure(result.plot(), output)

    pairs = [result[number : number + 2] for number in range(0, len(result), 2)]
    say_model(model, as_json)
    say_skipped(skipped, as_json)
    if as_json:
        found = [
            {"match": p.sources[1], "cosine": float(p.scores[0]), "values": p.values[:, 0].tolist()}
            for p in pairs
        ]
        say_json({"query": query, "matches": found, "failed": failures, "output": output})
        return status
    for pair in pairs:
        say(f"  cosine {float(pair.scores[0]):6.3f}  {pair.sources[1]}")
    say(f"wrote {output}")
    return status
