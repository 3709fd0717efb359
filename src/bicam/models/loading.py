"""`bicam.load`: from a name, a folder, a factory or a module to a `Model`."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import nn

from bicam.errors import BicamError, check_choice, failing_as
from bicam.files import PathLike, is_path
from bicam.images import Preprocess
from bicam.labels import read_labels
from bicam.models.adapter import NO_HEAD
from bicam.models.creating import describe, open_named, tune
from bicam.models.freezing import check_in_memory
from bicam.models.locating import NO_REVISION, is_factory
from bicam.models.model import Model
from bicam.models.outputs import Output
from bicam.models.prompts import Prompted, read_prompts
from bicam.models.readout import EMBEDDING, MULTI_LABEL, REGRESSION, SINGLE_LABEL, TASKS, Readout
from bicam.models.registry import library_model
from bicam.models.towers import towers_of
from bicam.models.vision_language import with_processor, writes_words
from bicam.models.weights import read_weights

Source = Model | nn.Module | PathLike
DTYPES = ("float32", "bfloat16", "float16", "float64")


def load(
    model: Source,
    *,
    revision: str | None = None,
    weights: PathLike | None = None,
    weights_key: str | None = None,
    preprocess: Any = None,
    labels: PathLike | Iterable[str] | Mapping[Any, str] | None = None,
    task: str | None = None,
    output: Output | None = None,
    prompts: PathLike | Iterable[str] | None = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> Model:
    """Get a model ready to be explained.

        model = bicam.load("google/vit-base-patch16-224")

    Args:
        model: A Hugging Face id, a timm name, `torchvision/NAME`, a local folder, an
            `nn.Module`, or `package.module:factory`.
        revision: A branch, tag or commit on the hub.
        weights: A fine-tune of that architecture: a checkpoint, a saved folder or a PEFT adapter.
            The head takes its size.
        weights_key: Which set of weights to take from a file with several, such as "model_ema".
        preprocess: A `Preprocess`, a torchvision pipeline or an image processor. For a
            vision-language model, its processor.
        labels: Class names in order, or a text or JSON file of them.
        task: "single-label" (softmax), "multi-label" (sigmoid), "regression" (values) or
            "embedding" (for `compare`).
        output: What to explain of all that `forward` returns: a key, an index or a function.
        prompts: Texts, or a .txt file of them, that become the classes of a CLIP or SigLIP model.
        tokenizer: For the prompts, where the model does not bring its own.
        device: By default the best one present for a named model; a module stays where it is.
        dtype: Such as "bfloat16". A module is copied before its dtype or weights change.
    """
    return open_model(
        model,
        headless=False,
        revision=revision,
        weights=weights,
        weights_key=weights_key,
        preprocess=preprocess,
        labels=labels,
        task=task,
        output=output,
        prompts=prompts,
        tokenizer=tokenizer,
        device=device,
        dtype=dtype,
    )


def open_model(
    source: Source,
    *,
    headless: bool,
    revision: str | None = None,
    weights: PathLike | None = None,
    weights_key: str | None = None,
    preprocess: Any = None,
    labels: Any = None,
    task: str | None = None,
    output: Output | None = None,
    prompts: Any = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> Model:
    """`load`, optionally accepting a backbone that is about to be given a head."""
    given: dict[str, Any] = {}
    texts = None if prompts is None else read_prompts(prompts)
    has_prompts = texts or (isinstance(source, Model) and source.prompts)
    if (has_prompts and output is not None) or (texts and task in (REGRESSION, EMBEDDING)):
        raise BicamError("prompts are classes, and go with no output, regression or embedding")
    is_encoder = bool(texts) or task == EMBEDDING
    if labels is not None:
        given["labels"] = read_labels(labels)
    if task is not None:
        check_choice("task", task, TASKS)
        given["stated_task"] = task
    if device is not None:
        given["stated_device"] = True
    output, dtype = _read_output(output), _read_dtype(dtype)
    if weights_key is not None and weights is None:
        raise BicamError("weights_key chooses among the weights in a file: give weights too")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise BicamError(f"revision is the name of a branch, a tag or a commit, not {revision!r}")

    with torch.inference_mode(False):
        tuned = None if weights is None else read_weights(weights, weights_key)
        if is_path(source):
            with failing_as(f"cannot load the model {str(source)!r}"):
                model = open_named(
                    source, revision, tuned, headless=headless, is_encoder=is_encoder
                )
            device = device or torch.accelerator.current_accelerator(check_available=True)
        else:
            model = _open_object(source, revision)
        if tuned or _would_be_cast(model.module, dtype):
            model = free_to_change(model, source)
        if tuned:
            with failing_as(f"cannot load the weights {weights}"):
                model = tune(model, tuned, keep_labels=isinstance(source, Model))
        if device is not None or dtype is not None:
            with failing_as(f"cannot use the device {device}"):
                model.module.to(device=device, dtype=dtype)
        if texts:
            model = _with_prompts(model, texts, tokenizer or getattr(preprocess, "tokenizer", None))

    if output is not None:
        model = _with_output(model, output)
    if task is None and model.output is None and writes_words(model):
        return with_processor(replace(model, **given), preprocess)
    if steps := _new_preprocess(model, preprocess, is_encoder=is_encoder):
        given["preprocess"] = steps
    model = replace(model, **given) if given else model
    if model.prompts and model.labels and len(model.labels) != len(model.prompts):
        raise BicamError(f"there are {len(model.labels)} labels for {len(model.prompts)} prompts")
    if not headless and model.output is None:
        _check_head(model, has_new_labels=labels is not None)
    return model


def free_to_change(model: Model, source: Source) -> Model:
    """The model that was opened from `source`, copied if the user may hold its module.

    That includes a factory's, which may hand out one module again and again.
    """
    if is_path(source) and not is_factory(source):
        return model
    with failing_as(f"cannot copy {model.name}, which must stay as it is"):
        return replace(model, module=copy.deepcopy(model.module))


def _read_output(output: Any) -> Output | None:
    if isinstance(output, Integral) and not isinstance(output, bool):
        return int(output)
    if output is None or isinstance(output, str) or callable(output):
        return output
    raise BicamError(f"output is a key, an index or a function, not {output!r}")


def _read_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if not isinstance(dtype, str):
        return dtype
    check_choice("dtype", dtype, DTYPES)
    return getattr(torch, dtype)


def _open_object(source: object, revision: str | None) -> Model:
    if not isinstance(source, Model | nn.Module):
        raise BicamError(f"model must be a name, a folder or an nn.Module, not {type(source)}")
    if revision is not None:
        raise BicamError(NO_REVISION.format("a module"))
    if isinstance(source, Model):
        return source
    model = describe(source)
    check_in_memory(model.module, model.module.parameters())
    return model


def _would_be_cast(module: nn.Module, dtype: torch.dtype | None) -> bool:
    tensors = chain(module.parameters(), module.buffers())
    return dtype is not None and any(t.is_floating_point() and t.dtype != dtype for t in tensors)


def _with_output(model: Model, output: Output) -> Model:
    """Labels and a task belong to one output. The module's own labels are for its logits."""
    if output == model.output:
        return model
    whole = model if model.output is None else describe(model.module)
    labels = whole.labels if output == "logits" else None
    return replace(model, output=output, labels=labels, stated_task=whole.stated_task)


def _new_preprocess(model: Model, given: Any, *, is_encoder: bool) -> Preprocess | None:
    """None where the model keeps what it has."""
    if given is None and model.preprocess:
        return None
    towers = towers_of(_without_prompts(model.module)) if is_encoder else None
    if towers and (steps := towers.preprocess(given)):
        return steps
    return None if given is None else Preprocess.convert(given)


def _check_head(model: Model, *, has_new_labels: bool) -> None:
    """As far as a library's model can be checked without running it."""
    if not (library := library_model(model.module)):
        return
    if not library.heads:
        if not model.stated_task:
            raise BicamError(NO_HEAD.format(name=model.name))
        return
    count = getattr(library.heads[0], "out_features", 0)
    if has_new_labels and count and model.stated_task != EMBEDDING:
        Readout.of(count, model.stated_task, model.labels)  # Checks the number of labels.


def _without_prompts(module: nn.Module) -> nn.Module:
    return module.model if isinstance(module, Prompted) else module


def _with_prompts(model: Model, prompts: tuple[str, ...], tokenizer: Any) -> Model:
    module = _without_prompts(model.module)
    if not (towers := towers_of(module)):
        raise BicamError(
            f"{model.name} has no text tower: prompts need a whole CLIP, SigLIP or open_clip model"
        )
    tokenizer = tokenizer or getattr(model.module, "tokenizer", None)
    steps = model.preprocess
    with suppress(BicamError):  # Its own can no longer be found once it is wrapped.
        steps = steps or model.require_preprocess()
    return replace(
        model,
        module=Prompted(module, prompts, tokenizer),
        preprocess=steps,
        labels=prompts,
        prompts=prompts,
        stated_task=SINGLE_LABEL if towers.bias is None else MULTI_LABEL,
    )
