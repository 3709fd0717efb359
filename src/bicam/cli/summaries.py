"""What `bicam explain` says of one photo, as JSON values and as text."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicam.cli.output import say

if TYPE_CHECKING:
    from bicam.evaluation import Check
    from bicam.explanation import Explanation

Summary = dict[str, Any]
_PRINTED = 12
"""The most maps that are listed for a method, unless it is as JSON."""


def summary_of(
    results: list[Explanation], checks: list[Check], output: Path, in_full: bool
) -> Summary:
    """From one result, and perhaps one check, for each method."""
    first, maps = results[0], []
    count = first.classes.shape[1] if in_full else min(first.classes.shape[1], _PRINTED)
    for number, result in enumerate(results):
        for index in range(count):
            entry = _map(result, index, in_full)
            if checks:
                entry["check"] = check_summary(checks[number], 0, index)
            maps.append(entry)
    if first.readout.shows_values:
        best = first.classes[0, :_PRINTED]
    else:
        best = first.probabilities[0].topk(min(5, len(first.names))).indices
    return {
        "image": first.sources[0],
        "task": first.task,
        "top": [_column(first, column) for column in best.tolist()],
        "maps": maps,
        "output": output,
    }


def _column(result: Explanation, column: int) -> Summary:
    number = "value" if result.readout.shows_values else "probability"
    shown = float(result.readout.shown(result.logits)[0, column])
    return {"class": column, "label": result.names[column], number: shown}


def _map(result: Explanation, index: int, in_full: bool) -> Summary:
    from bicam.explanation.captions import method_name

    versus = None if result.versus is None else int(result.versus[0])
    return _column(result, int(result.classes[0, index])) | {
        "versus": versus,
        "versus_label": None if versus is None else result.names[versus],
        "method": result.method,
        "method_label": method_name(result),
        "settings": result.settings,
        "fast_path": result.fast_path,
        "pnr": float(result.pnr[0, index]) if result.signed else None,
        "values": result.values[0, index].tolist() if in_full else None,
    }


def check_summary(check: Check, image: int, index: int) -> Summary:
    numbers = "before", "without_red", "without_blue", "without_random"
    names = *numbers, "beats_random", "barely_moved"
    found = {name: getattr(check, name)[image, index].item() for name in names}
    return found | {"verdict": check.verdict(image, index)}


def say_summary(summary: Summary, synonyms: bool) -> None:
    from bicam import labels

    def short(name: str, width: int = 26) -> str:
        return labels.short(name, width) if synonyms else name

    say()
    say(summary["image"])
    for entry in summary["top"]:
        name = short(entry["label"], 40)
        if "value" in entry:
            say(f"  {name} = {entry['value']:.4g}")
        else:
            say(f"  {_percent(entry['probability']):>8}  {name} ({entry['class']})")
    for entry in summary["maps"]:
        versus = "" if entry["versus"] is None else f" versus {short(entry['versus_label'])}"
        path = " (fast path)" if entry["fast_path"] else ""
        pnr = "" if entry["pnr"] is None else f", PNR {entry['pnr']:.3g}"
        say(f"  explained {short(entry['label'])}{versus}: {entry['method_label']}{path}{pnr}")
        if "check" in entry:
            say(f"    {entry['check']['verdict']}")
    say(f"  wrote {summary['output']}")


def _percent(probability: float) -> str:
    """A small one keeps two digits, as SigLIP's are tiny even for things that are there."""
    return f"{probability:.1%}" if probability >= 0.01 else f"{100 * probability:.2g}%"
