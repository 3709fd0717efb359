"""`bicam compare`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from bicam.cli.destinations import EXPLANATION, checked_kind, named_after
from bicam.cli.explaining import Checking
from bicam.cli.options import AsJson, BatchSize, ModelFlags, OneMethod, with_model
from bicam.cli.output import progress_bar, say, say_json, say_model, say_skipped, status_after
from bicam.cli.summaries import Summary, check_summary

if TYPE_CHECKING:
    from bicam.evaluation import Check
    from bicam.explanation import Explanation

_USUALLY_DRAWN, _MOST_DRAWN = 3, 12


@with_model
def compare(
    flags: ModelFlags,
    query: Annotated[Path, Argument(help="One photo.")],
    matches: Annotated[list[Path], Argument(metavar="MATCH...", help="Files or folders.")],
    top: Annotated[
        int | None,
        Option(min=1, help="Keep the k best matches. [default: list all, and draw the best three]"),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A figure, or a .safetensors file of all the listed pairs. "
            "[default: QUERY-bicam.png]",
        ),
    ] = None,
    check: Checking = False,
    method: OneMethod = "bicam+",
    batch_size: BatchSize = None,
    as_json: AsJson = False,
) -> int:
    """Rank a photo's matches, and draw why they are alike."""
    import bicam
    from bicam.drawing import save_figure
    from bicam.explanation.comparing import best_first, check_encoder
    from bicam.explanation.plotting import plot_pairs
    from bicam.images import list_images
    from bicam.methods import parse_method

    name, settings = parse_method(method)
    skipped: list[str] = []
    entries = list_images(matches, skipped)
    output = output or named_after(query)
    read = [query, flags.weights, *(entry.image for entry in entries)]
    kind = checked_kind(output, read, [EXPLANATION])
    model = replace(flags, task="embedding").load()
    if flags.task != "embedding":
        check_encoder(model)
    failures: list[str] = []
    try:
        with progress_bar("comparing") as progress:
            settings |= {"batch_size": batch_size, "progress": progress, "failures": failures}
            pairs = best_first(
                bicam.compare(model, query, entries, top=top, method=name, **settings)
            )
    finally:
        status = status_after(failures)

    count = min(top or _USUALLY_DRAWN, _MOST_DRAWN)
    drawn = pairs[: 2 * count]
    checked = bicam.check(model, drawn.sources, drawn, batch_size=batch_size) if check else None
    if kind == EXPLANATION:
        pairs.save(output)
    elif checked:
        from bicam.evaluation.check_figure import plot_checks

        save_figure(plot_checks([checked], len(drawn)), output)
    else:
        save_figure(plot_pairs([pairs], count), output)

    found = [_match(pairs, at, checked, as_json) for at in range(0, len(pairs), 2)]
    say_model(model, as_json)
    say_skipped(skipped, as_json)
    if as_json:
        say_json({"query": query, "matches": found, "failed": failures, "output": output})
        return status
    for rank, match in enumerate(found, 1):
        say(f"{rank:4}. cosine {match['cosine']:6.3f}  {match['match']}")
        for side, summary in match.get("check", {}).items():
            say(f"      on the {side}: {summary['verdict']}")
    say(f"wrote {output}")
    return status


def _match(pairs: Explanation, at: int, checked: Check | None, in_full: bool) -> Summary:
    """Of the pair whose query is image number `at`."""
    found: Summary = {"match": pairs.sources[at + 1], "cosine": float(pairs.logits[at])}
    if in_full:
        found["values"] = pairs.values[at : at + 2, 0].tolist()
    if checked and at < len(checked.explanation):
        found["check"] = {
            "query": check_summary(checked, at, 0),
            "match": check_summary(checked, at + 1, 0),
        }
    return found
