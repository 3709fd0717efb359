"""The weight-randomisation check (Adebayo et al., NeurIPS 2018): a map must depend on the model."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from bicam.errors import BicamError, check_choice
from bicam.evaluation.maps import Maps, values_of
from bicam.models import Model, Source, load
from bicam.models.prompts import Prompted
from bicam.models.registry import library_model

PARTS = ("head", "all")


def randomised(model: Source, part: str = "all", seed: int = 0) -> Model:
    """A copy whose weight matrices, in the "head" or in "all" layers, are noise of their size."""
    check_choice("part", part, PARTS)
    loaded = load(model)
    with loaded.frozen():
        module = copy.deepcopy(loaded.module)
    layers: list[nn.Module] = [module]
    if part == "head":
        own = [m for m in module.modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1:]
        library = library_model(module)
        layers = [*(library.heads if library else own)]
    weights: list[Tensor] = [p for layer in layers for p in layer.parameters() if p.ndim > 1]
    if isinstance(module, Prompted):  # The texts' embeddings are its head.
        weights = [module.texts, *(weights if part == "all" else [])]
    generator = torch.Generator().manual_seed(int(seed))
    for weight in weights:
        weight.copy_(
            torch.randn(weight.shape, generator=generator) * float(weight.std(correction=0))
        )
    return replace(loaded, module=module)


def similarity(first: Maps, second: Maps) -> Tensor:
    """Spearman's correlation of each pair of maps, `[images, classes]`. Flat maps give 0."""
    from scipy.stats import rankdata

    a, b = (values_of(maps) for maps in (first, second))
    if a.shape != b.shape:
        raise BicamError(f"cannot compare maps of shapes {list(a.shape)} and {list(b.shape)}")
    a, b = (torch.from_numpy(rankdata(v.flatten(2).numpy(), axis=2)).float() for v in (a, b))
    return torch.cosine_similarity(a - a.mean(2, True), b - b.mean(2, True), dim=2)
