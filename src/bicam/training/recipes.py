"""`bicam.train`."""

import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from bicam.errors import BicamError, check_choice, check_count, check_positive, failing_as
from bicam.files import PathLike, owning
from bicam.images import Inputs
from bicam.labels import described
from bicam.models import MULTI_LABEL, SINGLE_LABEL, Model, Source, trained
from bicam.models.identity import identify
from bicam.models.loading import free_to_change, open_model
from bicam.models.networks import TsCam, VitShapley, tokens
from bicam.models.registry import library_model
from bicam.runs import outside
from bicam.tracing import Pooling, structure_of
from bicam.training.checkpoints import Checkpoints, checkpoint_paths
from bicam.training.data import Photos, split_photos
from bicam.training.heads import HEAD_EPOCHS, HEAD_RATE, fit_head, fit_whole, held_out_score
from bicam.training.loop import StageProgress, Trainer
from bicam.training.shapley import fit_shapley

KINDS = ("head", "tscam", "shapley")
EPOCHS, RATE = 5, 1e-4


def train(
    kind: str,
    model: Source,
    data: PathLike,
    output: PathLike,
    *,
    epochs: int | None = None,
    finetune: bool = False,
    learning_rate: float | None = None,
    batch_size: int = 16,
    mixed_precision: bool = False,
    seed: int = 0,
    progress: StageProgress | None = None,
) -> dict[str, Any]:
    """Train on a copy of `model`, and save a folder that `bicam.load` opens.

    The same call goes on from the last finished epoch, unless the photos, their labels, the model
    or a setting changed. It returns the held-out accuracy or mAP, the "reused_epochs" per stage,
    and what was left out: the photos that "failed" to be read, and the files that it "skipped".

    Args:
        kind: "head", "tscam" or "shapley".
        data: Class folders, ImageNet, VOC or COCO.
        epochs: By default 50 for a head on a frozen backbone, and otherwise 5.
        finetune: For "head", go on to train the whole model.
        learning_rate: By default 1e-3 for a head on a frozen backbone, and otherwise 1e-4.
        mixed_precision: Compute in bfloat16. The weights stay in float32.
        progress: Called with the steps done, their total and the stage's name.
    """
    check_choice("kind", kind, KINDS)
    if finetune and kind != "head":
        raise BicamError(f"finetune is an option of head, not of {kind}")
    probing = kind == "head" and not finetune
    epochs = (HEAD_EPOCHS if probing else EPOCHS) if epochs is None else epochs
    rate = (HEAD_RATE if probing else RATE) if learning_rate is None else learning_rate
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    check_count("seed", seed, least=0)
    check_positive("learning_rate", rate)
    # A checkpoint that held NumPy's numbers could not be read back.
    epochs, batch_size, seed, rate = int(epochs), int(batch_size), int(seed), float(rate)
    folder = Path(output)
    resumable = not trained.is_trained(folder) and checkpoint_paths(folder)
    if any(folder.glob("[!.]*")) and not resumable:
        raise BicamError(f"{folder} is not empty: give a new folder")

    source = open_model(model, headless=True)
    module = free_to_change(source, model).module
    steps = source.require_preprocess()
    loaded = Model(module, source.name, steps, labels=None, stated_task=SINGLE_LABEL)
    library = library_model(loaded.module)
    if not library or library.model is not loaded.module:
        raise BicamError("training needs a plain timm, transformers or torchvision model")
    adapter, device = library.adapter, loaded.device
    loaded.module.float().eval().requires_grad_(False)
    loaded.blank_input()
    failed: list[str] = []
    skipped: list[str] = []
    photos, held_out = (part.readable(failed) for part in split_photos(loaded, data, skipped))
    settings = {
        "kind": kind,
        "photos": photos.digest,
        "held_out": held_out.digest,
        "classes": photos.names,
        "multi_label": photos.multi_label,
        "epochs": epochs,
        "finetune": finetune,
        "rate": rate,
        "batch_size": batch_size,
        "mixed_precision": mixed_precision,
        "seed": seed,
    }

    start = time.monotonic()
    with owning(folder), torch.random.fork_rng([]), torch.inference_mode(False):
        with (
            TemporaryDirectory(prefix=".", dir=folder) as trial,
            failing_as("this model could not be saved"),
        ):
            adapter.save(loaded.module, Path(trial))
        checkpoints = Checkpoints(folder, _backbone_identity(loaded, adapter), settings)
        trainer = Trainer(
            checkpoints, device, mixed_precision, seed, batch_size, progress or (lambda *_: None)
        )
        torch.manual_seed(seed)
        adapter.reset_head(loaded.module, len(photos.names))
        loaded.module.to(device).eval()
        task = MULTI_LABEL if photos.multi_label else SINGLE_LABEL
        loaded = replace(loaded, labels=tuple(map(described, photos.names)), stated_task=task)
        shape = None if kind == "head" else _token_shape(loaded, photos)
        if kind != "tscam":
            plan = (epochs, rate) if probing else (HEAD_EPOCHS, HEAD_RATE)
            fit_head(trainer, loaded, photos, adapter.heads(loaded.module), *plan)
        torch.manual_seed(seed)  # Whether the head was fitted or resumed.
        if finetune:
            fit_whole(trainer, loaded, photos, [(loaded.module, rate)], epochs)
        elif shape and kind == "tscam":
            cam = TsCam(loaded.module, **shape).to(device)
            loaded = replace(loaded, module=cam)
            fit_whole(
                trainer, loaded, photos, [(cam.backbone, rate), (cam.head, 10 * rate)], epochs
            )
        elif shape:
            network = VitShapley(loaded.module, **shape).to(device).eval()
            loaded = replace(loaded, module=network)
            fit_shapley(trainer, loaded, photos, network, epochs, rate)
        report: dict[str, Any] = held_out_score(trainer, loaded, held_out)
        report |= {"train_photos": len(photos), "held_out_photos": len(held_out), "epochs": epochs}
        report |= {"task": loaded.task, "seconds": round(time.monotonic() - start)}
        trained.store(folder, loaded, report)
        for checkpoint in checkpoint_paths(folder):
            checkpoint.unlink()
    left_out = {"failed": failed, "skipped": outside(folder, skipped)}
    return report | left_out | {"reused_epochs": checkpoints.reused}


def _backbone_identity(model: Model, adapter: Any) -> dict[str, Any]:
    """A backbone's head is drawn anew at each load, so it is identified under a fixed one."""
    device, random = model.device, np.random.RandomState(0)
    adapter.reset_head(model.module, 16)
    for head in adapter.heads(model.module):
        for parameter in head.parameters():
            drawn = torch.from_numpy(random.uniform(-1, 1, parameter.shape))
            parameter.data = drawn.to(parameter.device, torch.float32)
    model.module.to(device)
    return identify(model).fields


def _token_shape(model: Model, photos: Photos) -> dict[str, Any]:
    blank = model.place(model.blank_input()[None])
    with model.frozen() as modules:
        structure = structure_of(model, modules, Inputs(blank))
        keys = structure.sites[0].keys
        is_plain = structure.pooling is not Pooling.MIXED
        if not is_plain or keys.placed[0] or not keys.placed[-keys.grid.size :].all():
            raise BicamError(
                f"TS-CAM and ViT-Shapley need one stack of attention with a class token first, "
                f"which {model.name} is not"
            )
        width = tokens(model.module, blank).shape[-1]
    return {"width": width, "classes": len(photos.names), "grid": list(keys.grid.shape)}
