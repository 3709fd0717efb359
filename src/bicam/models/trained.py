"""The folder that training writes: the library's own files, and what bicam adds to them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save
from torch import nn

from bicam.errors import failing_as
from bicam.files import read_text, stamp, unstamp, write_bytes
from bicam.images import Preprocess
from bicam.models.adapter import State, load_state
from bicam.models.model import Model
from bicam.models.networks import TsCam, VitShapley
from bicam.models.registry import library_model

VERSION = 1
DESCRIPTION, ADDED = "bicam.json", "added.safetensors"
NETWORKS: dict[str, Any] = {network.kind: network for network in (TsCam, VitShapley)}


def is_trained(folder: Path) -> bool:
    return (folder / DESCRIPTION).exists()


def _split(module: nn.Module) -> tuple[State, State]:
    state = module.state_dict()
    backbone = {key: value for key, value in state.items() if key.startswith("backbone.")}
    return backbone, {
        key: value.cpu().contiguous() for key, value in state.items() if key not in backbone
    }


def store(folder: Path, model: Model, report: dict[str, Any]) -> None:
    """Write a model. The description goes last, and marks the folder as complete."""
    module: Any = model.module
    network = None
    if isinstance(module, TsCam | VitShapley):
        write_bytes(folder / ADDED, save(_split(module)[1]))
        module, network = module.backbone, {"kind": module.kind, **module.options}
    library = library_model(module)
    assert library is not None
    preprocess = model.require_preprocess()
    if preprocess.pipeline and preprocess.pipeline.converts:
        preprocess = replace(preprocess, pipeline=None)
    with failing_as(f"cannot write {folder}"):
        library.adapter.save(library.model, folder)
        if preprocess.pipeline and hasattr(preprocess.pipeline.source, "save_pretrained"):
            preprocess.pipeline.source.save_pretrained(folder)
    fields = {
        "labels": model.labels,
        "task": model.task,
        "preprocess": preprocess.stored(),
        "network": network,
        "report": report,
    }
    write_bytes(folder / DESCRIPTION, stamp("model", VERSION, fields).encode())


def restore(folder: Path, module: nn.Module) -> Model:
    """Complete the library's `module`, read from this folder, with what `store` added."""
    fields = unstamp(read_text(folder / DESCRIPTION), "model", VERSION, folder / DESCRIPTION)
    preprocess = _preprocess(fields["preprocess"], module)
    if network := fields["network"]:
        module = NETWORKS[network.pop("kind")](module, **network).eval()
        load_state(module, _split(module)[0] | load_file(folder / ADDED))
    return Model(module, str(folder), preprocess, tuple(fields["labels"]), fields["task"])


def _preprocess(stored: dict[str, Any], module: nn.Module) -> Preprocess:
    """Code is not stored, but the library can make a transform or a saved processor again."""
    preprocess = Preprocess.from_stored(stored)
    if preprocess.pipeline and (library := library_model(module)):
        adapter, inner = library
        own = adapter.preprocess(inner, download=False)
        if own:
            own = replace(own, value_range=preprocess.value_range)
            return own if own.agrees_with(stored) else preprocess
    return preprocess
