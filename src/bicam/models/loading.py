"""`bicam.load`: from a name, a folder, a factory or a module to a `Model`."""

import copy
import json
import pkgutil
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bicam.errors import BicamError, check_choice, failing_as
from bicam.files import PathLike, is_path, read_text
from bicam.images import Preprocess
from bicam.labels import read_labels
from bicam.models import trained
from bicam.models.adapter import NO_HEAD, Adapter, State, load_state
from bicam.models.model import MULTI_LABEL, SINGLE_LABEL, Model
from bicam.models.registry import ADAPTERS, library_model, unwrap

Source = Model | nn.Module | PathLike
DTYPES = ("float32", "bfloat16", "float16", "float64")
_FACTORY = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


def load(
    model: Source,
    *,
    weights: PathLike | None = None,
    preprocess: Any = None,
    labels: PathLike | Iterable[str] | Mapping[Any, str] | None = None,
    task: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> Model:
    """Get a model ready to be explained.

        model = bicam.load("google/vit-base-patch16-224")

    Args:
        model: A Hugging Face id, a timm name, `torchvision/NAME`, a local folder, an
            `nn.Module`, or `package.module:factory`.
        weights: A fine-tune's state dict file for that architecture. The head takes its size.
        preprocess: A `Preprocess`, a torchvision pipeline or an image processor.
        labels: Class names in order, or a text or JSON file of them.
        task: "single-label" (softmax) or "multi-label" (sigmoid).
        device: By default the best one present for a named model; a module stays where it is.
        dtype: Such as "bfloat16". A module is copied before its dtype or weights change.
    """
    return open_model(model, weights, preprocess, labels, task, device, dtype, headless=False)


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
) -> Model:
    """`load`, optionally accepting a backbone that is about to be given a head."""
    given: dict[str, Any] = {}
    if preprocess is not None:
        given["preprocess"] = Preprocess.convert(preprocess)
    if labels is not None:
        given["labels"] = read_labels(labels)
    if task is not None:
        check_choice("task", task, (SINGLE_LABEL, MULTI_LABEL))
        given["task"] = task
    if isinstance(dtype, str):
        check_choice("dtype", dtype, DTYPES)
        dtype = getattr(torch, dtype)

    with torch.inference_mode(False):
        state = None if weights is None else _read_state(weights)
        if is_path(source):
            with failing_as(f"cannot load the model {str(source)!r}"):
                model = _open(source, state, headless)
            device = device or torch.accelerator.current_accelerator(check_available=True)
        elif isinstance(source, Model | nn.Module):
            model = source if isinstance(source, Model) else _describe(source)
            if state is not None or dtype not in (None, model.dtype):  # The caller's must survive.
                model = replace(model, module=copy.deepcopy(model.module))
            if state is not None:
                _load_resizing(model.module, state)
        else:
            raise BicamError(f"model must be a name, a folder or an nn.Module, not {type(source)}")
        if device is not None or dtype is not None:
            with failing_as(f"cannot use the device {device}"):
                model.module.to(device=device, dtype=dtype)

    if state is not None and not isinstance(source, Model):
        given.setdefault("labels", None)  # A fine-tune's classes are not its base model's.
    model = replace(model, **given) if given else model
    if library := library_model(model.module):
        heads = library[0].heads(library[1])
        if not heads and not headless:
            raise BicamError(NO_HEAD.format(name=model.name))
        if labels is not None and (count := getattr(heads and heads[0], "out_features", 0)) > 1:
            model.class_names(count)
    return model


def _open(source: PathLike, state: State | None, headless: bool) -> Model:
    name = str(source)
    if _FACTORY.fullmatch(name):
        module = pkgutil.resolve_name(name)
        module = module if isinstance(module, nn.Module | Model) else module()
        if not isinstance(module, nn.Module | Model):
            raise BicamError(f"{name} must return an nn.Module, not {type(module)}")
        model = module if isinstance(module, Model) else _describe(module, name)
        if state is not None:
            _load_resizing(model.module, state)
        return model
    adapter, key = _locate(source)
    module = adapter.create(key, state, headless).eval()
    if isinstance(key, Path) and trained.is_trained(key):
        return trained.restore(key, module)
    return _describe(module, name, download=True)


def _locate(source: PathLike) -> tuple[Adapter, str | Path]:
    name, path = str(source), Path(source).expanduser()
    if path.is_dir():
        return _by_config(path / "config.json"), path
    if path.is_file():
        raise BicamError(f"{name} is a file: name its architecture, and give the file as weights")
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise BicamError(f"there is no model folder {name}")
    owner, _, rest = name.rpartition("/")
    if owner == "torchvision":
        return ADAPTERS[owner], rest
    if owner in ("", "timm"):
        import timm

        if timm.is_model(rest):
            return ADAPTERS["timm"], rest
        if not owner:
            raise BicamError(f"unknown model {name!r}: it is no timm name, OWNER/NAME or folder")
    return _by_config(_hub_config(name)), name


def _hub_config(name: str) -> str:
    from huggingface_hub import (
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
        return cached
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))  # One try, where a download retries.
        return hf_hub_download(name, "config.json")
    except Exception as error:
        raise BicamError(
            f"cannot get the model {name!r}: it is not a local folder, and Hugging Face cannot "
            "be reached or has no such public model"
        ) from error


def _by_config(path: PathLike) -> Adapter:
    config = json.loads(read_text(path))
    keys = {"architecture": "timm", "model_type": "transformers", "torchvision": "torchvision"}
    for key, library in keys.items():
        if key in config:
            return ADAPTERS[library]
    raise BicamError(f"{path} describes neither a timm nor a transformers model")


def _describe(module: nn.Module, name: str | None = None, download: bool = False) -> Model:
    module = unwrap(module)
    name = name or type(module).__name__
    if not (library := library_model(module)):
        return Model(module, name, None, None, SINGLE_LABEL)
    adapter, inner = library
    task = MULTI_LABEL if adapter.multi_label(inner) else SINGLE_LABEL
    return Model(module, name, adapter.preprocess(inner, download), adapter.labels(inner), task)


def _read_state(path: PathLike) -> State:
    from pickle import UnpicklingError

    from safetensors.torch import load_file

    with failing_as(f"cannot read the weights {path}"):
        try:
            safe = str(path).lower().endswith(".safetensors")
            state: Any = load_file(path) if safe else torch.load(path, "cpu", weights_only=True)
        except UnpicklingError as error:
            raise BicamError(
                f"{path} is not a plain state dict, and pickled code is never run: "
                "save model.state_dict() alone"
            ) from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())) or not state:
        raise BicamError(f"{path} is not a state dict of tensors")
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    parallel = all(key.startswith("module.") for key in state)
    return {key.removeprefix("module." * parallel): value for key, value in state.items()}


def _load_resizing(module: nn.Module, state: State) -> None:
    """Load into a user's module, whose last linear layer takes the size it has in `state`."""
    linear = [(name, m) for name, m in module.named_modules() if isinstance(m, nn.Linear)]
    name, old = linear[-1] if linear else ("", None)
    new = state.get(f"{name}.weight")
    if old is None or new is None or len(new) == old.out_features:
        return load_state(module, state)
    weight = old.weight
    head = nn.Linear(old.in_features, len(new), old.bias is not None, weight.device, weight.dtype)
    module.set_submodule(name, head)
    load_state(module, state)
