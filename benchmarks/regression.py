"""Does red raise a value? python benchmarks/regression.py [--photos FOLDER] [--picture FILE]

DeiT-Tiny is fine-tuned to give the radius of a planted disc: with the radii as they are, and
shifted below zero. The disc raises the value either way, so it should be red either way. As a
control it is also tuned on positive targets that the disc lowers, where it should be blue.
"""

import argparse
import copy
import random
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps
from speed import header, row
from torch import Tensor, nn

import bicam
from bicam.images import find_images
from bicam.methods import parse_method

SIDE, PATCH, TUNED_BLOCKS, EPOCHS, BATCH = 128, 16, 4, 8, 16
TRAIN, HELD_OUT = 1000, 200
RADII = (0.5, 2.0)  # In patches.
TARGETS = {
    "radius": lambda radius: radius,
    "radius - 4": lambda radius: radius - 4,
    "4 - radius": lambda radius: 4 - radius,
}
METHODS = ("bicam", "bicam+")
PREPROCESS = bicam.Preprocess((SIDE, SIDE))


class Planted(NamedTuple):
    photo: Image.Image
    mask: np.ndarray
    radius: float


def backgrounds(folder: Path | None, split: str, count: int) -> list[Image.Image]:
    if folder is None:
        noise = np.random.randint(0, 256, (count, 5, 5, 3), np.uint8)
        return [Image.fromarray(n).resize((SIDE, SIDE), Image.Resampling.BICUBIC) for n in noise]
    paths = random.sample(find_images(folder / split), count)
    return [ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE)) for path in paths]


def plant(photo: Image.Image) -> Planted:
    radius = random.uniform(*RADII)
    centre = [random.uniform(radius * PATCH, SIDE - radius * PATCH) for _ in "xy"]
    mask = Image.new("1", photo.size)
    ImageDraw.Draw(mask).circle(centre, radius * PATCH, fill=1)
    disc = Image.new("RGB", photo.size, (255, 220, 0))
    return Planted(Image.composite(disc, photo, mask), np.array(mask), radius)


def frozen_tokens(net: nn.Module, planted: list[Planted]) -> Tensor:
    """What enters the tuned blocks. It is computed once."""
    early = copy.deepcopy(net)
    early.blocks, early.norm = early.blocks[:-TUNED_BLOCKS], nn.Identity()
    pixels = torch.stack([PREPROCESS.input(each.photo) for each in planted])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return torch.cat([early.forward_features(part) for part in pixels.split(BATCH)])


def fine_tuned(net: nn.Module, tokens: Tensor, targets: Tensor) -> nn.Module:
    """On the raw targets, so that the network has to learn their sign too."""
    net = copy.deepcopy(net)
    late = nn.Sequential(net.blocks[-TUNED_BLOCKS:], net.norm)
    groups = [{"params": late.parameters()}, {"params": net.head.parameters()}]
    optimiser = torch.optim.AdamW(groups, fused=True)
    batches = [b for _ in range(EPOCHS) for b in torch.randperm(len(tokens)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [2e-4, 2e-3], len(batches))
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16):
            features = late(tokens[batch])[:, 0]
        optimiser.zero_grad()
        F.mse_loss(net.head(features.float())[:, 0], targets[batch]).backward()
        optimiser.step()
        schedule.step()
    return net


def shares(result: bicam.Explanation, planted: list[Planted]) -> list[str]:
    """How often the disc is net red, and how often the highest pixel is on it."""
    pairs = [(result.heatmap(n).numpy(), each.mask) for n, each in enumerate(planted)]
    red = np.mean([heat[mask].sum() > 0 for heat, mask in pairs])
    peak = np.mean([mask.flat[heat.argmax()] for heat, mask in pairs])
    return [f"{red:.1%}", f"{peak:.1%}"]


class WithTable(nn.Module):
    """The radius, plus a linear function of a table's row."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net, self.linear = net, nn.Linear(5, 1)

    def forward(self, pixels: Tensor, table: Tensor) -> Tensor:
        return self.net(pixels) + self.linear(table)


def with_table(net: nn.Module, planted: list[Planted]) -> None:
    module, table = WithTable(net), torch.randn(len(planted), 5)
    model = bicam.load(module, preprocess=PREPROCESS, task="regression")
    photos, start = [each.photo for each in planted], time.process_time()
    result = bicam.explain(model, photos, inputs={"table": table})
    spent = time.process_time() - start
    with torch.no_grad():
        wanted = module(torch.stack([PREPROCESS.input(photo) for photo in photos]), table)
    header("Photo and table", "CPU seconds", "Largest difference to `forward`", "Net red", "Peak")
    difference = f"{(result.scores - wanted).abs().max():.1g}"
    row(f"{len(result)} photos in one call", f"{spent:.1f}", difference, *shares(result, planted))


def draw(models: list[bicam.Model], path: Path) -> None:
    random.seed(0)
    cat = ImageOps.fit(Image.open(bicam.SAMPLE), (SIDE, SIDE), centering=(0, 0))
    photo, figure = plant(cat).photo, Figure(figsize=(7, 2.8), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models)), models, strict=True):
        bicam.explain(model, photo).plot(ax=axes)
    figure.savefig(path, dpi=90, bbox_inches="tight")


def main(folder: Path | None, picture: Path | None) -> None:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    train, held_out = (
        [plant(photo) for photo in backgrounds(folder, split, count)]
        for split, count in (("train", TRAIN), ("val", HELD_OUT))
    )
    net = timm.create_model(
        "deit_tiny_patch16_224.fb_in1k", pretrained=True, img_size=SIDE, num_classes=1
    ).eval()
    tokens = frozen_tokens(net, train)
    radii, true = (torch.tensor([each.radius for each in part]) for part in (train, held_out))
    area = np.mean([each.mask.mean() for each in held_out])
    print(f"{HELD_OUT} held-out images, of which the disc covers {area:.1%} on average")
    header("Targets", "Values", "Mean error", "Method", "Disc net red", "Peak on the disc")
    photos, models = [each.photo for each in held_out], []
    for title, target in TARGETS.items():
        tuned = fine_tuned(net, tokens, target(radii))
        model = bicam.load(tuned, preprocess=PREPROCESS, task="regression", labels=[title])
        for method in METHODS:
            name, settings = parse_method(method)
            result = bicam.explain(model, photos, method=name, **settings)
            values = result.scores[:, 0]
            span = f"{values.min():.2f} to {values.max():.2f}"
            error = f"{(values - target(true)).abs().mean():.3f}"
            row(title, span, error, f"`{method}`", *shares(result, held_out))
        models.append(model)
    with_table(models[0].module, held_out[:100])
    if picture:
        draw(models, picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="With train/ and val/. [default: generated]")
    parser.add_argument("--picture", type=Path, help="Draw a disc on the sample, under each model.")
    arguments = parser.parse_args()
    main(arguments.photos, arguments.picture)
