"""Training ViT-Shapley (Covert et al., ICLR 2023): first the surrogate, then the explainer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bicam.images import Inputs
from bicam.models import MULTI_LABEL, Model, Readout
from bicam.models.networks import VitShapley
from bicam.tracing import MaskedPass, structure_of
from bicam.training.data import Photos
from bicam.training.heads import class_loss
from bicam.training.loop import Trainer

PAIRS = 4
"""Complementary pairs of masks per image and step."""


def random_masks(size_weights: Tensor, count: int) -> Tensor:
    """`[count, patches]`, showing k patches with a chance in proportion to `size_weights[k]`."""
    sizes = torch.multinomial(size_weights, count, replacement=True)
    return torch.rand(count, len(size_weights) - 1).argsort(1) < sizes[:, None]


def shapley_kernel(patches: int) -> Tensor:
    size = torch.arange(1, patches)
    return F.pad(1 / (size * (patches - size)), (1, 1))


def masked_logits(network: VitShapley, inputs: Tensor, shown: Tensor) -> Tensor:
    surrogate = Model(network.surrogate, "the surrogate", None, None, MULTI_LABEL)
    with surrogate.frozen() as modules:
        structure = structure_of(surrogate, modules, Inputs(inputs))
    masked = MaskedPass(structure, shown.to(inputs.device))
    return masked.run(lambda: network.surrogate_logits(inputs))


def fit_shapley(
    trainer: Trainer, model: Model, photos: Photos, network: VitShapley, epochs: int, rate: float
) -> None:
    readout = Readout.of(len(photos.names), model.task, None)
    patches = network.grid[0] * network.grid[1]

    def value(inputs: Tensor, shown: Tensor) -> Tensor:
        with torch.no_grad():
            return readout.probabilities(masked_logits(network, inputs, shown))

    def surrogate_loss(batch: tuple[Tensor, Tensor]) -> Tensor:
        """Cross-entropy to the classifier's output, which is KL up to a constant."""
        with torch.no_grad():
            wanted = readout.probabilities(model(batch[0]))
        shown = random_masks(torch.ones(patches + 1), len(wanted))
        return class_loss(masked_logits(network, batch[0], shown), wanted, photos.multi_label)

    def explainer_loss(batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs = batch[0]
        masks = random_masks(shapley_kernel(patches), PAIRS * len(inputs)).view(PAIRS, -1, patches)
        masks = torch.cat([masks, ~masks]).to(inputs.device)
        gains = torch.stack([value(inputs, shown) for shown in masks]) - network.empty
        phi = network.shapley_values(inputs, value(inputs, torch.ones_like(masks[0])))
        return (gains - (masks[:, :, None] * phi).sum(3)).square().sum(2).mean()

    trainer.fit(
        "surrogate",
        [(network.surrogate, rate)],
        len(photos),
        photos.batches,
        surrogate_loss,
        epochs,
    )
    blank = model.blank_input()[None].to(trainer.device)
    network.empty.copy_(value(blank, torch.zeros(1, patches, dtype=torch.bool))[0])
    network.explainer.load_state_dict(network.surrogate.state_dict())
    added = nn.ModuleList([network.block, network.mlp])
    groups = [(network.explainer, rate), (added, 3 * rate)]
    trainer.fit("explainer", groups, len(photos), photos.batches, explainer_loss, epochs)
