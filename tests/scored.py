"""Tiny models whose outputs or inputs are not a plain classifier's. The commands load them too."""

import base64
import json
import re

import numpy as np
import torch
import zoo
from torch import nn
from torchvision.transforms import functional as T

import bicam

VALUES = ["age", "weight", "height"]


class Then(nn.Module):
    """`function(outputs, **inputs)` after a timm ViT with so many outputs."""

    def __init__(self, function=lambda z: z, outputs=3, **options):
        super().__init__()
        self.net = zoo.lively(zoo.timm_vit(num_classes=outputs, **options))
        self.function = function

    def forward(self, pixels, **inputs):
        return self.function(self.net(pixels), **inputs)


class Fusion(nn.Module):
    """Image features, gated by a table's row and by the mean of some unmasked words."""

    def __init__(self):
        super().__init__()
        self.net = zoo.timm_vit(num_classes=0)
        self.table, self.words, self.head = nn.Linear(2, 24), nn.Embedding(9, 24), nn.Linear(24, 3)
        zoo.lively(self)

    def forward(self, pixels, table, ids, mask):
        words = (self.words(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(self.net(pixels) * (self.table(table) + words))


def rows_for_fusion(count):
    generator = torch.Generator().manual_seed(0)
    return {
        "table": torch.randn(count, 2, generator=generator),
        "ids": torch.randint(9, (count, 4), generator=generator),
        "mask": torch.arange(4) <= torch.randint(4, (count, 1), generator=generator),
    }


def loaded(module, **options):
    return bicam.load(module, preprocess=zoo.PREPROCESS, **options)


def regression():
    return loaded(Then(), task="regression", labels=VALUES)


def one_output(**options):
    """Always below zero."""
    return loaded(Then(lambda z: z - 30, 1), **options)


def two_heads():
    return loaded(Then(lambda z: {"age": z[:, 0], "kind": z[:, 1:]}))


def tensors(photos):
    """The photos as model input, without the library."""
    resized = [T.to_tensor(T.resize(photo, [32, 48])) for photo in photos]
    return torch.stack(resized) * 2 - 1


def photos_of(report):
    """The page's data on each photo, with the number that it shows for each column."""
    text = re.search(r'type="application/json">(.*?)</script>', report.html)[1]
    return [
        photo | {"chances": np.frombuffer(base64.b64decode(photo["chances"]), "<f4").copy()}
        for photo in json.loads(text)["photos"]
    ]
