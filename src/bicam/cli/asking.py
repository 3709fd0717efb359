"""`bicam ask`."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bicam.cli.destinations import EXPLANATION, REPORT, checked_kind, named_after
from bicam.cli.options import AsJson
from bicam.cli.output import progress_bar, say, say_json, say_table
from bicam.errors import BicamError, failing_as

if TYPE_CHECKING:
    from bicam.explanation import Explanation

CHAT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def ask(
    images: Annotated[list[Path], Argument(metavar="IMAGE", help="One photo.")],
    question: Annotated[str, Argument(help="In quotes.")],
    answer: Annotated[
        str | None, Option(help="The answer to explain. [default: the model's own]")
    ] = None,
    words: Annotated[
        list[str] | None,
        Option("--word", "-w", help="A word, or its number from 0. Repeatable. [default: all]"),
    ] = None,
    versus: Annotated[str | None, Option(help="Explain why a word, and not this one.")] = None,
    method: Annotated[str, Option(help="bicam+, or the baseline tam.")] = "bicam+",
    max_tokens: Annotated[int, Option(min=1, help="Where the model's answer is cut short.")] = 64,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A figure, an .html report or a .safetensors file. [default: IMAGE-bicam.png]",
        ),
    ] = None,
    name: Annotated[
        str,
        Option("--model", "-m", help="A Hugging Face id, a folder or package.module:factory."),
    ] = CHAT_MODEL,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    weights: Annotated[Path | None, Option(help="A fine-tune, such as a PEFT adapter.")] = None,
    changes: Annotated[
        list[str] | None,
        Option(
            "--processing",
            metavar="KEY=JSON",
            help="A setting of the image processor, such as do_image_splitting=false. Repeatable.",
        ),
    ] = None,
    value_range: Annotated[
        str | None,
        Option(metavar="LOW,HIGH", help="The stored values of black and white, such as 0,4095."),
    ] = None,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1. [default: the best]")] = None,
    dtype: Annotated[str | None, Option(help="Such as bfloat16.")] = None,
    as_json: AsJson = False,
) -> None:
    """Draw what a vision-language model saw for each word of its answer."""
    import bicam
    from bicam.asking.photo import one_photo
    from bicam.drawing import save_figure

    if len(images) > 1 and not images[1].exists():
        raise BicamError("give one image, and then the question in quotes")
    levels: Any = None if value_range is None else value_range.split(",")
    one_photo(images, levels)  # Before any download.
    output = output or named_after(images[0])
    kind = checked_kind(output, [*images, weights], [EXPLANATION, REPORT])
    if kind == REPORT and method == "tam":
        raise BicamError("the report shows signed maps, and tam's are unsigned")
    options: dict[str, Any] = {"answer": answer, "words": words, "versus": versus, "method": method}
    options |= {"max_tokens": max_tokens, "processing": dict(map(_setting, changes or ()))}
    model = bicam.load(name, revision=revision, weights=weights, device=device, dtype=dtype)
    with progress_bar("answering") as bar:
        progress = partial(bar, stage="mapping words")
        result = bicam.ask(
            model, images, question, value_range=levels, progress=progress, **options
        )
    if kind == REPORT:
        bicam.view_answer(result, output)
    elif kind == EXPLANATION:
        result.save(output)
    else:
        save_figure(result.plot(), output)

    if as_json:
        say_json(_report(result) | {"output": output})
        return
    say(f"model: {model.name} (on {model.device})")
    _say_answer(result)
    say(f"wrote {output}")


def _setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    with failing_as(f"--processing takes KEY=JSON, such as do_pad=false; not {text!r}", ValueError):
        return key, json.loads(value.lower())


def _report(result: Explanation) -> dict[str, Any]:
    answer = result.answer
    assert answer is not None
    maps = dict(zip(result.classes[0].tolist(), result.values[0].tolist(), strict=True))
    words = [
        {
            "word": result.names[number],
            "span": span,
            "probability": float(result.probabilities[0, number]),
            "dependence": answer.dependence[number],
            "values": maps.get(number),
        }
        for number, span in enumerate(answer.spans)
    ]
    versus = {"word": result.names[-1], "probability": float(result.probabilities[0, -1])}
    return {
        "model": result.model,
        "method": result.method,
        "image": result.sources[0],
        "question": answer.question,
        "text": answer.text,
        "cut_short": answer.cut_short,
        "words": words,
        "versus": None if result.versus is None else versus,
    }


def _say_answer(result: Explanation) -> None:
    from bicam.explanation.answer import times

    answer, chances = result.answer, result.probabilities[0].tolist()
    assert answer is not None
    for line in answer.text.splitlines():
        say(line)
    if answer.cut_short:
        say("(cut short: raise --max-tokens for more)")
    rows = [
        (number, result.names[number], f"{chances[number]:.3g}", times(answer.dependence[number]))
        for number in result.classes[0].tolist()
    ]
    if result.versus is not None:
        rows.append(("versus", result.names[-1], f"{chances[-1]:.3g}", ""))
    say()
    say_table(("", "word", "probability", "with the photo"), rows)
