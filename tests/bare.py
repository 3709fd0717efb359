"""A ViT in plain torch. A Ray worker that gets it is spared the seconds that timm takes to load."""

import torch
from torch import nn


class BareViT(nn.Module):
    def __init__(self, patches, classes, width=24):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, 8)
        self.places = nn.Parameter(torch.randn(1, patches + 1, width) / 50)
        layer = nn.TransformerEncoderLayer(width, 2, width, 0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, classes)

    def forward(self, pixels):
        tokens = nn.functional.pad(self.patches(pixels).flatten(2).mT, (0, 0, 1, 0))
        return self.head(self.blocks(tokens + self.places)[:, 0])
