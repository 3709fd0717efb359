"""A training's checkpoints, one per stage, each knowing what it was made from."""

import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, final

import torch
from torch import nn

from bicam.errors import BicamError, failing_as
from bicam.files import stamp, to_json, unstamp, writing
from bicam.models import identity

VERSION = 1
STAGES = ("head", "model", "surrogate", "explainer")


def checkpoint_paths(folder: Path) -> list[Path]:
    """Those that exist. Another program's file of such a name is an error."""
    paths = [path for stage in STAGES if (path := _path(folder, stage)).exists()]
    for path in paths:
        _read(path)
    return paths


@final
@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    model: dict[str, Any]
    """The identity of the model that the training starts from."""
    settings: dict[str, Any]
    """All else that the weights depend on."""
    reused: dict[str, int] = field(default_factory=dict)
    """Per stage, the epochs that a checkpoint spared."""

    def save(self, stage: str, done: int, trained: nn.Module, optimiser: Any) -> None:
        about = stamp("checkpoint", VERSION, {**self.model, **self.settings, "done": done})
        state = {"weights": trained.state_dict(), "optimiser": optimiser.state_dict()}
        with writing(_path(self.folder, stage)) as scratch, scratch.open("wb") as file:
            torch.save(state | {"about": about}, file)

    def resume(self, stage: str, trained: nn.Module, optimiser: Any) -> int:
        """The epochs done. A checkpoint that was made from anything else counts for none."""
        path = _path(self.folder, stage)
        if not path.exists():
            return 0
        state = _read(path)
        about, settings = state["about"], json.loads(to_json(self.settings))
        changed = any(about.get(name) != value for name, value in settings.items())
        if changed or not identity.same_model(about, self.model):
            return 0
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch writes checksums, but does not check them.
                return 0
        trained.load_state_dict(state["weights"])
        optimiser.load_state_dict(state["optimiser"])
        self.reused[stage] = about["done"]
        return about["done"]


def _path(folder: Path, stage: str) -> Path:
    assert stage in STAGES
    return folder / f"checkpoint-{stage}.pt"


def _read(path: Path) -> dict[str, Any]:
    with failing_as(f"cannot read {path} (delete it, or give another folder)"):
        state = torch.load(path, "cpu", weights_only=True)
    if not isinstance(state, dict) or not isinstance(state.get("about"), str):
        raise BicamError(f"{path} is not bicam's checkpoint: give another folder")
    return state | {"about": unstamp(state["about"], "checkpoint", VERSION, path)}
