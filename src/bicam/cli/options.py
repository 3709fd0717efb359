"""The flags that several commands share."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from bicam.errors import BicamError, failing_as
from bicam.files import check_output, records_format

if TYPE_CHECKING:
    from bicam.models import Model

DEFAULT_MODEL = "google/vit-base-patch16-224"
PROMPT_MODEL = "google/siglip-base-patch16-224"
EMBEDDING_MODEL = "facebook/dinov2-small"

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Seed = Annotated[int, Option(min=0, help="The seed of everything random.")]
BatchSize = Annotated[
    int | None, Option(min=1, help="Images per pass. [default: to suit the device and the method]")
]
OneMethod = Annotated[str, Option(help="A method, with any settings, as in bicam:layers=4.")]
Methods = Annotated[
    list[str] | None,
    Option(
        "--method",
        help="A method, with any settings, as in bicam:layers=4. Repeatable. [default: bicam+]",
    ),
]
Ray = Annotated[
    str | None, Option(metavar="[ADDRESS]", help="Run on Ray: locally, or on this cluster.")
]
ClassMap = Annotated[
    Path | None,
    Option(help="A CSV with the columns name,class: the model's class for each folder or label."),
]
Table = Annotated[Path | None, Option(help="Also write the table as .csv or .json.")]
Split = Annotated[str, Option(help="The dataset's split.")]
PhotoRange = Annotated[
    str | None, Option(metavar="FIRST-LAST", help="Only these photos, counted from 1.")
]


@dataclass(frozen=True)
class ModelFlags:
    """`bicam.load`'s arguments."""

    name: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="A Hugging Face id, a timm name, torchvision/NAME, a folder or "
            f"package.module:factory. [default: {DEFAULT_MODEL}; with prompts, {PROMPT_MODEL}; "
            f"to compare, {EMBEDDING_MODEL}]",
        ),
    ] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    weights: Annotated[
        Path | None, Option(help="A fine-tune: a checkpoint, a saved folder or a PEFT adapter.")
    ] = None
    weights_key: Annotated[
        str | None, Option(help="Which weights, in a file with several, such as model_ema.")
    ] = None
    labels: Annotated[Path | None, Option(help="Class names: one a line, or JSON.")] = None
    prompt: Annotated[
        list[str] | None,
        Option(help="A text that becomes a class of a CLIP or SigLIP model. Repeatable."),
    ] = None
    prompts: Annotated[Path | None, Option(help="A file of such texts, one a line.")] = None
    task: Annotated[
        str | None, Option(help="single-label, multi-label, regression or embedding.")
    ] = None
    output_key: Annotated[
        str | None, Option(help="The key or index to explain, of what the model returns.")
    ] = None
    size: Annotated[
        str | None, Option(help="Resize the shorter side to N, or the photo to HxW.")
    ] = None
    crop: Annotated[str | None, Option(help="Then crop the centre to N or HxW.")] = None
    interpolation: Annotated[str | None, Option(help="Such as bilinear or bicubic.")] = None
    mean: Annotated[str | None, Option(help="R,G,B, or one value for every channel.")] = None
    std: Annotated[str | None, Option(help="Likewise.")] = None
    value_range: Annotated[
        str | None,
        Option(metavar="LOW,HIGH", help="The stored values of black and white, such as 0,4095."),
    ] = None
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1. [default: the best]")] = None
    dtype: Annotated[str | None, Option(help="Such as bfloat16.")] = None

    def load(self, headless: bool = False) -> Model:
        changes = self._preprocessing()
        from bicam.cli.preprocessing import with_changed_preprocess
        from bicam.models.loading import open_model
        from bicam.models.prompts import read_prompts

        prompts = [*(read_prompts(self.prompts) if self.prompts else ()), *(self.prompt or ())]
        usual = EMBEDDING_MODEL if self.task == "embedding" else DEFAULT_MODEL
        model = open_model(
            self.name or (PROMPT_MODEL if prompts else usual),
            weights=self.weights,
            labels=self.labels,
            task=self.task,
            device=self.device,
            dtype=self.dtype,
            headless=headless,
            prompts=prompts or None,
            revision=self.revision,
            weights_key=self.weights_key,
            output=int(key) if (key := self.output_key) and re.fullmatch(r"-?\d+", key) else key,
        )
        return with_changed_preprocess(model, changes)

    def _preprocessing(self) -> dict[str, Any]:
        """The flags that were given. A new size drops the model's own crop."""
        changes: dict[str, Any] = {"crop": None} if self.size else {}
        for name, kind in (("size", int), ("crop", int), ("mean", float), ("std", float)):
            if text := getattr(self, name):
                with failing_as(f"--{name} takes numbers", ValueError):
                    numbers = tuple(map(kind, re.split("[x, ]+", text.strip())))
                changes[name] = numbers[0] if len(numbers) == 1 else numbers
        if self.value_range is not None:
            try:
                low, high = map(float, self.value_range.split(","))
            except ValueError as error:
                raise BicamError(
                    f"--value-range takes LOW,HIGH, such as 0,4095; not {self.value_range!r}"
                ) from error
            changes["value_range"] = (low, high)
        return changes | ({"interpolation": self.interpolation} if self.interpolation else {})


def with_model(command: Callable[..., Any]) -> Callable[..., Any]:
    """Spell out a command's first parameter, a `ModelFlags`, as one flag per field."""
    flags = inspect.signature(ModelFlags).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @wraps(command)
    def spelled_out(**given: Any) -> Any:
        return command(ModelFlags(**{name: given.pop(name) for name in flags}), **given)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *flags.values())]
    spelled_out.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spelled_out.__annotations__ = {p.name: p.annotation for p in parameters}
    return spelled_out


def check_outputs(table: Path | None, figure: Path | None, inputs: list[Any]) -> None:
    from bicam.drawing import figure_format

    for path, check_format in ((table, records_format), (figure, figure_format)):
        if path:
            check_format(path)
            check_output(path, inputs)


def photo_slice(text: str | None) -> slice:
    if text is None:
        return slice(None)
    if not (found := re.fullmatch(r"([1-9]\d*)-(\d*)", text)):
        raise BicamError(f"--photos takes a range such as 201-400, not {text!r}")
    return slice(int(found[1]) - 1, int(found[2]) if found[2] else None)
