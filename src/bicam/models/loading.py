"""`bicam.load`: from a name, a folder, a factory or a module to a `Model`."""

import copy
import pkgutil
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bicam.errors import BicamError, check_choice, failing_as
from bicam.files import PathLike, is_path
from bicam.images import Preprocess
from bicam.labels import read_labels
from bicam.models import trained
from bicam.models.adapter import NO_HEAD, Adapter
from bicam.models.freezing import check_in_memory
from bicam.models.hub import CONFIG, WEIGHTS, Files, resolve
from bicam.models.model import Model
from bicam.models.outputs import Output
from bicam.models.prompts import Prompted, read_prompts
from bicam.models.readout import EMBEDDING, MULTI_LABEL, REGRESSION, SINGLE_LABEL, TASKS, Readout
from bicam.models.registry import ADAPTERS, library_model, unwrap
from bicam.models.towers import OPEN_CLIP_CONFIG, create_open_clip, open_clip_from, towers_of
from bicam.models.vision_language import with_processor, writes_words
from bicam.models.weights import PEFT_CONFIG, FullWeights, PeftWeights, Weights, read_weights

Source = Model | nn.Module | PathLike
DTYPES = ("float32", "bfloat16", "float16", "float64")
_FACTORY = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_NO_REVISION = "revision is for a model on the Hugging Face hub, which {} is not"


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
        weights,
        preprocess,
        labels,
        task,
        device,
        dtype,
        headless=False,
        revision=revision,
        weights_key=weights_key,
        output=output,
        prompts=prompts,
        tokenizer=tokenizer,
    )


def open_model(
    source: Source,
    weights: PathLike | None = None,
    preprocess: Any = None,
    labels: Any = None,
    task: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    headless: bool,
    revision: str | None = None,
    weights_key: str | None = None,
    output: Output | None = None,
    prompts: Any = None,
    tokenizer: Any = None,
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
    if output is not None:
        if isinstance(output, bool) or not (isinstance(output, str | int) or callable(output)):
            raise BicamError(f"output is a key, an index or a function, not {output!r}")
        given["output"] = output
        if labels is None and output != "logits" and not isinstance(source, Model):
            given["labels"] = None  # The model's own names are for its own columns.
    if device is not None:
        given["stated_device"] = True
    if isinstance(dtype, str):
        check_choice("dtype", dtype, DTYPES)
        dtype = getattr(torch, dtype)
    if weights_key is not None and weights is None:
        raise BicamError("weights_key chooses among the weights in a file: give weights too")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise BicamError(f"revision is the name of a branch, a tag or a commit, not {revision!r}")

    with torch.inference_mode(False):
        tuned = None if weights is None else read_weights(weights, weights_key)
        if is_path(source):
            with failing_as(f"cannot load the model {str(source)!r}"):
                model = _open(source, revision, tuned, headless, is_encoder)
            device = device or torch.accelerator.current_accelerator(check_available=True)
        elif isinstance(source, Model | nn.Module):
            if revision is not None:
                raise BicamError(_NO_REVISION.format("a module"))
            model = source if isinstance(source, Model) else _describe(source)
            if model is not source:
                check_in_memory(model.module, model.module.parameters())
            if tuned or dtype not in (None, model.dtype):  # The caller's must survive.
                model = replace(model, module=copy.deepcopy(model.module))
        else:
            raise BicamError(f"model must be a name, a folder or an nn.Module, not {type(source)}")
        if tuned:
            with failing_as(f"cannot load the weights {weights}"):
                model = _tune(model, tuned, keep_labels=isinstance(source, Model))
        if device is not None or dtype is not None:
            with failing_as(f"cannot use the device {device}"):
                model.module.to(device=device, dtype=dtype)

        if texts:
            model = _with_prompts(model, texts, tokenizer or getattr(preprocess, "tokenizer", None))

    if output is None and task is None and model.output is None and writes_words(model):
        return with_processor(replace(model, **given), preprocess)
    towers = towers_of(_without_prompts(model.module)) if is_encoder else None
    if (
        towers
        and (preprocess is not None or not model.preprocess)
        and (own := towers.preprocess(preprocess))
    ):
        given["preprocess"] = own
    elif preprocess is not None:
        given["preprocess"] = Preprocess.convert(preprocess)
    model = replace(model, **given) if given else model
    if model.prompts and model.labels and len(model.labels) != len(model.prompts):
        raise BicamError(f"there are {len(model.labels)} labels for {len(model.prompts)} prompts")
    if not headless and model.output is None and (library := library_model(model.module)):
        if not library.heads and not model.stated_task:
            raise BicamError(NO_HEAD.format(name=model.name))
        count = getattr(library.heads and library.heads[0], "out_features", 0)
        if labels is not None and count and model.stated_task != EMBEDDING:
            Readout.of(count, model.stated_task, model.labels)  # Checks the number of labels.
    return model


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


def _open(
    source: PathLike, revision: str | None, tuned: Weights | None, headless: bool, is_encoder: bool
) -> Model:
    """A model that is ready for `tuned`, with no weights of its own where those replace them."""
    name = str(source)
    if _FACTORY.fullmatch(name):
        if revision is not None:
            raise BicamError(_NO_REVISION.format(name))
        module = pkgutil.resolve_name(name)
        module = module if isinstance(module, nn.Module | Model) else module()
        if not isinstance(module, nn.Module | Model):
            raise BicamError(f"{name} must return an nn.Module, not {type(module)}")
        model = module if isinstance(module, Model) else _describe(module, name)
        # A factory may hand out one module again and again.
        return replace(model, module=copy.deepcopy(model.module)) if tuned else model
    if name.startswith("open_clip/") and not Path(name).is_dir():
        _, architecture, *tag = name.split("/", 2)
        return _describe(create_open_clip(architecture, tag[0] if tag else None), name)
    place = _locate(source, revision)
    if isinstance(place, Files) and _is_for_open_clip(place, is_encoder):
        return _describe(open_clip_from(place), name)
    if isinstance(place, Files) and is_encoder and not place.find(PEFT_CONFIG, trained.DESCRIPTION):
        return _describe(_by_config(place).create_encoder(place).eval(), name, download=True)
    headless = headless or bool(tuned and tuned.replaces_head)
    if isinstance(place, Files) and place.find(PEFT_CONFIG):
        adapter = PeftWeights(place)
        base = _create(name, _base_of(place), True, headless or adapter.replaces_head)
        # transformers applies an adapter that lies beside whole weights.
        applied = hasattr(base.module, "peft_config")
        return base if applied else _tune(base, adapter, keep_labels=False)
    return _create(name, place, not isinstance(tuned, FullWeights), headless)


def _is_for_open_clip(files: Files, is_encoder: bool) -> bool:
    """timm's repositories of CLIP models also have a config, of the image tower alone."""
    if files.find(CONFIG) and (not is_encoder or "model_type" in files.read(CONFIG)):
        return False
    return bool(files.find(OPEN_CLIP_CONFIG))


def _locate(source: PathLike, revision: str | None) -> Files | str:
    """A model's files, or its name in a library as `LIBRARY/NAME`."""
    name, path = str(source), Path(source).expanduser()
    owner, _, rest = name.rpartition("/")
    if revision is not None and (path.is_dir() or owner == "torchvision"):
        raise BicamError(_NO_REVISION.format(name))
    if path.is_dir():
        return Files(path)
    if path.is_file():
        raise BicamError(f"{name} is a file: name its architecture, and give the file as weights")
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise BicamError(f"there is no model folder {name}")
    if owner == "torchvision":
        return name
    if owner in ("", "timm"):
        import timm

        if timm.is_model(rest):
            return f"timm/{rest}@{revision}" if revision else f"timm/{rest}"
        if not owner:
            raise BicamError(f"unknown model {name!r}: it is no timm name, OWNER/NAME or folder")
    return resolve(name, revision, CONFIG, PEFT_CONFIG, OPEN_CLIP_CONFIG)


def _base_of(files: Files) -> Files | str:
    """The model that a PEFT adapter was trained on. A file's word is never taken as a factory."""
    if files.find(CONFIG) and files.find(*WEIGHTS):
        return files
    config = files.read(PEFT_CONFIG)
    advice = "give its base as the model, and the adapter's folder as weights"
    if not (base := config.get("base_model_name_or_path")):
        raise BicamError(f"the adapter {files} does not name its base model: {advice}")
    try:
        return _locate(base, config.get("revision"))
    except BicamError as error:
        raise BicamError(f"the base of the adapter {files}: {error}; or {advice}") from error


def _create(name: str, place: Files | str, pretrained: bool, headless: bool) -> Model:
    if isinstance(place, str):
        library, _, key = place.partition("/")
        module = ADAPTERS[library].create(key, pretrained, headless).eval()
        return _describe(module, name)
    module = _by_config(place).create(place, pretrained, headless).eval()
    if place.find(trained.DESCRIPTION):
        place.find(trained.ADDED)
        return replace(trained.restore(place.folder, module), name=name)
    return _describe(module, name, download=True)


def _by_config(files: Files) -> Adapter:
    config = files.read(CONFIG)
    # A TimmWrapper's config has both of the first two.
    keys = {"model_type": "transformers", "architecture": "timm", "torchvision": "torchvision"}
    for key, library in keys.items():
        if key in config:
            return ADAPTERS[library]
    raise BicamError(f"the {CONFIG} of {files} describes neither a timm nor a transformers model")


def _describe(module: nn.Module, name: str | None = None, download: bool = False) -> Model:
    module = unwrap(module)
    preprocess, labels, task = None, None, None
    if library := library_model(module):
        adapter, inner = library
        labels = adapter.labels(inner)
        task = adapter.task(inner)
        with suppress(BicamError):  # Tensors need none. Photos make `Model` ask again, and raise.
            preprocess = None if adapter.writes(inner) else adapter.preprocess(inner, download)
    return Model(module, name or type(module).__name__, preprocess, labels, task)


def _tune(model: Model, tuned: Weights, keep_labels: bool) -> Model:
    """A new head's classes are not the base model's. A fine-tune's folder may name them."""
    module = tuned.put_into(model.module)
    labels = model.labels if keep_labels or not tuned.replaces_head else None
    model = replace(model, module=module, labels=labels)
    if not tuned.files or not (library := library_model(module)):
        return model
    adapter, inner = library
    before = _describe(module)
    has_labels = adapter.adopt(inner, tuned.files)
    after = _describe(module, download=True)
    if after.preprocess != before.preprocess:
        model = replace(model, preprocess=after.preprocess)
    if after.stated_task != before.stated_task:
        model = replace(model, stated_task=after.stated_task)
    return replace(model, labels=after.labels or labels) if has_labels else model
