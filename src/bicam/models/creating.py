"""Making a `Model` of a name or a module, and putting a fine-tune into one."""

import pkgutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import nn

from bicam.errors import BicamError, failing_as
from bicam.files import PathLike
from bicam.models import trained
from bicam.models.adapter import Adapter
from bicam.models.hub import CONFIG, Files
from bicam.models.locating import NO_REVISION, base_of, is_factory, is_for_open_clip, locate
from bicam.models.model import Model
from bicam.models.registry import ADAPTERS, library_model, unwrap
from bicam.models.towers import create_open_clip, open_clip_from
from bicam.models.weights import PEFT_CONFIG, FullWeights, PeftWeights, Weights


def open_named(
    source: PathLike,
    revision: str | None,
    tuned: Weights | None,
    *,
    headless: bool,
    is_encoder: bool,
) -> Model:
    """A model that is ready for `tuned`, with no weights of its own where those replace them."""
    name = str(source)
    if is_factory(name):
        if revision is not None:
            raise BicamError(NO_REVISION.format(name))
        return _from_factory(name)
    if name.startswith("open_clip/") and not Path(name).is_dir():
        _, architecture, *tag = name.split("/", 2)
        return describe(create_open_clip(architecture, tag[0] if tag else None), name)
    place = locate(source, revision)
    headless = headless or bool(tuned and tuned.replaces_head)
    if isinstance(place, Files):
        if is_for_open_clip(place, is_encoder=is_encoder):
            return describe(open_clip_from(place), name)
        if is_encoder and not place.fetch(PEFT_CONFIG, trained.DESCRIPTION):
            return describe(_by_config(place).create_encoder(place).eval(), name, download=True)
        if place.fetch(PEFT_CONFIG):
            return _from_peft(name, place, headless=headless)
    return _create(name, place, pretrained=not isinstance(tuned, FullWeights), headless=headless)


def _from_factory(name: str) -> Model:
    """The module or model of this name, or the one that a call with no arguments returns."""
    found = pkgutil.resolve_name(name)
    if callable(found) and not isinstance(found, nn.Module | Model):
        with failing_as(f"{name} failed when called with no arguments", TypeError):
            found = found()
    if not isinstance(found, nn.Module | Model):
        raise BicamError(f"{name} must be or return an nn.Module, not {type(found)}")
    return found if isinstance(found, Model) else describe(found, name)


def _from_peft(name: str, files: Files, *, headless: bool) -> Model:
    adapter = PeftWeights(files)
    headless = headless or adapter.replaces_head
    base = _create(name, base_of(files), pretrained=True, headless=headless)
    # transformers applies an adapter that lies beside whole weights.
    applied = hasattr(base.module, "peft_config")
    return base if applied else tune(base, adapter, keep_labels=False)


def _create(name: str, place: Files | str, *, pretrained: bool, headless: bool) -> Model:
    if isinstance(place, str):
        library, _, key = place.partition("/")
        module = ADAPTERS[library].create(key, pretrained, headless).eval()
        return describe(module, name)
    module = _by_config(place).create(place, pretrained, headless).eval()
    if place.fetch(trained.DESCRIPTION):
        place.fetch(trained.ADDED)
        return replace(trained.restore(place.folder, module), name=name)
    return describe(module, name, download=True)


def _by_config(files: Files) -> Adapter:
    config = files.read(CONFIG)
    # A TimmWrapper's config has both of the first two.
    keys = {"model_type": "transformers", "architecture": "timm", "torchvision": "torchvision"}
    for key, library in keys.items():
        if key in config:
            return ADAPTERS[library]
    raise BicamError(f"the {CONFIG} of {files} describes neither a timm nor a transformers model")


def describe(module: nn.Module, name: str | None = None, *, download: bool = False) -> Model:
    module = unwrap(module)
    preprocess, labels, task = None, None, None
    if library := library_model(module):
        adapter, inner = library
        labels = adapter.labels(inner)
        task = adapter.task(inner)
        with suppress(BicamError):  # Tensors need none. Photos make `Model` ask again, and raise.
            preprocess = None if adapter.writes(inner) else adapter.preprocess(inner, download)
    return Model(module, name or type(module).__name__, preprocess, labels, task)


def tune(model: Model, tuned: Weights, *, keep_labels: bool) -> Model:
    """A new head's classes are not the base model's. A fine-tune's folder may name them."""
    module = tuned.put_into(model.module)
    labels = model.labels if keep_labels or not tuned.replaces_head else None
    model = replace(model, module=module, labels=labels)
    if not tuned.files or not (library := library_model(module)):
        return model
    adapter, inner = library
    before = describe(module)
    has_labels = adapter.adopt(inner, tuned.files)
    after = describe(module, download=True)
    if after.preprocess != before.preprocess:
        model = replace(model, preprocess=after.preprocess)
    if after.stated_task != before.stated_task:
        model = replace(model, stated_task=after.stated_task)
    return replace(model, labels=after.labels or labels) if has_labels else model
