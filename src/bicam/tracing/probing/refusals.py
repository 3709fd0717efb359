"""Why a surveyed model cannot be explained, in words that name the true cause."""

import torch
from torch import Tensor, nn

from bicam.errors import BicamError, NotFiniteError
from bicam.models import Model, Reading
from bicam.models.registry import library_model
from bicam.tracing import graphs
from bicam.tracing.probing.missed import check_all_noticed
from bicam.tracing.probing.survey import Survey
from bicam.tracing.structure import Site


def check_one_view(model: Model, sites: list[Site]) -> None:
    """One map needs all sites to cover the same part of the image, give or take a cell."""
    for site in sites:
        for own, first in zip(site.grid, sites[0].grid, strict=True):
            slack = max(own.pitch, first.pitch)
            if max(abs(own.start - first.start), abs(own.end - first.end)) >= slack:
                raise BicamError(
                    f"{model.name} runs attention on different crops of the image, which one map "
                    "cannot show: explain one crop at a time"
                )


_PROJECTIONS = (".visual_projection.weight", ".visual.proj")


def check_survey(survey: Survey, reading: Reading) -> None:
    model, output = survey.model, reading.columns
    finite = bool(output.isfinite().all())
    if survey.gaps.first and (not finite or not survey.placed):
        raise BicamError(survey.gaps.first)
    if not finite:
        raise NotFiniteError(f"the output of {model.name} holds NaN or infinity")
    check_all_noticed(survey, output)
    if survey.misplaced:
        raise BicamError(
            f"cannot tell where the tokens of {model.name} lie in the image: {survey.misplaced}"
        )
    if not survey.placed:
        raise BicamError(f"{model.name} {_without_sites(survey)}")
    leaves = {id(leaf) for leaf in graphs.leaves(graphs.walk(output.grad_fn))}
    if not any(id(call.leaf) in leaves for call in survey.placed):
        raise BicamError(f"no gradient leads from the output of {model.name} to its attention")
    if not model.stated_task and not model.labels and _is_embedding(survey, reading):
        raise BicamError(
            f"{model.name} returns an embedding of {output.shape[1]} numbers, not classes: add a "
            "head (`bicam train head`), or use compare. If they are classes or values after all, "
            "state the task"
        )


def _without_sites(survey: Survey) -> str:
    if any(isinstance(module, torch.jit.ScriptModule) for module in survey.modules):
        return "is TorchScript, which hides its attention: give the nn.Module that it was made from"
    if any(call.in_head for call in survey.calls):
        return "only pools by learned weights, and has no attention between queries and keys"
    if any(call.sees_input for call in survey.calls):
        return (
            "attends only over channels or pooled features, whose keys have no place in the image"
        )
    if survey.calls:
        return "has no attention that sees the image"
    return (
        "has no softmax attention: bicam explains vision transformers, not CNNs or other ways "
        "to mix tokens"
    )


def is_for_video(modules: list[nn.Module]) -> bool:
    configs = (getattr(module, "config", None) for module in modules)
    has_frames = any(hasattr(config, "num_frames") for config in configs)
    return has_frames or any(isinstance(module, nn.Conv3d) for module in modules)


def _is_embedding(survey: Survey, reading: Reading) -> bool:
    output = reading.columns
    if reading.unsquashed or output.shape[1] <= 2:
        return False
    has_unit_length = torch.allclose(output.norm(dim=1), output.new_ones(()), atol=2e-3)
    return has_unit_length or _is_projection(survey) or _has_no_head(survey, output)


def _has_no_head(survey: Survey, output: Tensor) -> bool:
    """Whether the last block's own sum of attention and MLP reaches the output."""
    leaves = {id(call.leaf) for call in survey.placed}

    def takes_attention(product: graphs.Node) -> bool:
        behind = (graphs.walk(node, graphs.is_product) for node in graphs.inputs_of(product))
        return any(id(leaf) in leaves for nodes in behind for leaf in graphs.leaves(nodes))

    call = survey.placed[-1]
    heads_width = call.leaf.numel() // (len(output) * call.shape[0])
    width = getattr(call.projection, "out_features", heads_width)
    last = graphs.products_behind(output.grad_fn)
    return output.shape[1] % width == 0 and len(last) > 1 and any(map(takes_attention, last))


def _is_projection(survey: Survey) -> bool:
    """A CLIP tower ends in a linear layer as a classifier does, so only its name tells."""
    for name, weight in survey.model.module.named_parameters():
        if weight is survey.last_weight and (name == "proj" or f".{name}".endswith(_PROJECTIONS)):
            return True
    return any(
        library.adapter.projects(library.model)
        and any(head.weight is survey.last_weight for head in library.heads)
        for library in filter(None, map(library_model, survey.modules))
    )
