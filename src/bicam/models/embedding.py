"""One vector per image from any encoder, for `task="embedding"`."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from bicam.models.prompts import Prompted
from bicam.models.registry import call, library_model
from bicam.models.towers import towers_of


def has_known_embedding(module: nn.Module) -> bool:
    return isinstance(module, Prompted) or bool(towers_of(module) or library_model(module))


def embed(module: nn.Module, pixels: Tensor, /, **extras: Any) -> Any:
    """An image tower's embedding, a classifier's features, or what a backbone returns."""
    if towers := module.towers if isinstance(module, Prompted) else towers_of(module):
        return towers.embed_images(pixels)
    if not (library := library_model(module)):
        return call(module, pixels, **extras)
    if not library.heads or library.adapter.projects(library.model):
        return library.adapter.embedding(library.model, call(module, pixels, **extras))
    return head_inputs(library.heads, lambda: call(module, pixels, **extras))


def head_inputs(heads: Sequence[nn.Module], run: Callable[[], Any]) -> Tensor:
    """What these heads are given during `run`, side by side: `[images, features]`."""
    features: list[Tensor] = []
    thread = threading.get_ident()

    def note(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:
            features.append(args[0].flatten(1))

    with ExitStack() as hooks:
        for head in heads:
            hooks.enter_context(head.register_forward_pre_hook(note))
        run()
    return torch.cat(features, dim=1)
