"""Does the map find the object on each kind of attention? python benchmarks/shapes.py [KIND...]

A small member of each family is trained to name a shape at a random place among clutter. The
table gives how often, in held-out images, the map's peak lies on the shape and (in brackets) in
its bounding box. Trained weights are kept under runs/shapes.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from timm.models import byobnet, maxxvit, mobilevit
from timm.models.levit import Levit
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from torch import Tensor, nn

import bicam
from bicam.evaluation.job import control_map
from bicam.methods import parse_method

SIDE, SHAPES = 96, 4
CLASSES = SHAPES + 1
"""Training also has images with no shape, or one shape could be known by the others' absence."""


def draw(count: int, kinds: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Images of a disc, a square, a triangle or a cross, with their classes and masks.

    Each also has a ring that is as bright as the shape and says nothing of the class.
    """

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(count, *shape, generator=generator)

    radius = uniform(14, 20, 1, 1)
    centre = radius[:, None] + uniform(0, 1, 2, 1, 1) * (SIDE - 2 * radius[:, None])
    at = torch.arange(SIDE) + 0.5
    y, x = (at[:, None] - centre[:, 0]) / radius, (at - centre[:, 1]) / radius
    reach, nearest = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    shapes = [
        x**2 + y**2 < 1,
        reach < 0.9,
        (y < 1) & (2 * x.abs() < y + 1),
        (reach < 1) & (nearest < 0.4),
    ]
    classes = torch.randint(kinds, (count,), generator=generator)
    masks = torch.stack([*shapes, reach < 0], 1)[torch.arange(count), classes]
    clutter = F.interpolate(uniform(-1.5, 0.5, 3, 7, 7), SIDE, mode="bicubic")
    opposite = (centre - 12 + uniform(0.4, 0.6, 2, 1, 1) * (SIDE - 24)) % (SIDE - 24) + 12
    distance = torch.hypot(at[:, None] - opposite[:, 0], at - opposite[:, 1])
    clutter = torch.where((distance[:, None] - 9).abs() < 3.5, uniform(0.7, 1.7, 3, 1, 1), clutter)
    images = torch.where(masks[:, None], uniform(0.7, 1.7, 3, 1, 1), clutter)
    return images + uniform(-0.2, 0.2, 3, SIDE, SIDE), classes, masks


def max_vit() -> nn.Module:
    window = maxxvit.MaxxVitTransformerCfg(dim_head=16, window_size=(3, 3), grid_size=(3, 3))
    config = maxxvit.MaxxVitCfg(
        embed_dim=(16, 32, 64),
        depths=(1, 1, 2),
        block_type=("C", "M", "M"),
        stem_width=8,
        conv_cfg=maxxvit.MaxxVitConvCfg(expand_ratio=2.0),
        transformer_cfg=window,
    )
    return maxxvit.MaxxVit(config, img_size=SIDE, num_classes=CLASSES)


def mobile_vit() -> nn.Module:
    blocks = (
        mobilevit._inverted_residual_block(d=1, c=16, s=2, br=2.0),
        mobilevit._mobilevit_block(
            d=1, c=24, s=2, transformer_dim=32, transformer_depth=2, patch_size=2, br=2.0
        ),
        mobilevit._mobilevit_block(
            d=1, c=32, s=2, transformer_dim=48, transformer_depth=2, patch_size=2, br=2.0
        ),
    )
    config = byobnet.ByoModelCfg(blocks, stem_chs=8, stem_pool="", downsample="", act_layer="silu")
    return byobnet.ByobNet(config, num_classes=CLASSES)


def small(name: str, **options: object) -> Callable[[], nn.Module]:
    return lambda: timm.create_model(name, img_size=SIDE, num_classes=CLASSES, **options)


MEMBERS: dict[str, tuple[str, Callable[[], nn.Module]]] = {
    "pvt": (
        "Pooled keys (PVTv2)",
        lambda: PyramidVisionTransformerV2(
            num_classes=CLASSES,
            depths=(1, 2, 2),
            embed_dims=(16, 32, 64),
            num_heads=(1, 2, 4),
            sr_ratios=(4, 2, 1),
            mlp_ratios=(2, 2, 2),
        ),
    ),
    "mobilevit": ("A convolutional stem (MobileViT)", mobile_vit),
    "levit": (
        "A convolutional stem, and stages joined by attention (LeViT)",
        lambda: Levit(
            SIDE,
            num_classes=CLASSES,
            embed_dim=(64, 96),
            key_dim=16,
            depth=(2, 2),
            num_heads=(2, 3),
        ),
    ),
    "maxvit": ("Grid attention (MaxViT)", max_vit),
    "cait": (
        "Class attention (CaiT)",
        small("cait_xxs24_224", patch_size=12, embed_dim=48, depth=3, num_heads=3, init_values=0.3),
    ),
    "xcit": (
        "Class attention after channel attention (XCiT)",
        small("xcit_nano_12_p16_224", embed_dim=64, depth=3, num_heads=2),
    ),
}


def trained(kind: str, seed: int) -> nn.Module:
    steps = 2000 if kind == "cait" else 400  # With no convolutions, it learns slowly.
    torch.manual_seed(seed)
    module, path = MEMBERS[kind][1](), Path("runs", "shapes", f"{kind}-{steps}-{seed}.pt")
    if not path.exists():
        generator = torch.Generator().manual_seed(seed)
        optimiser = torch.optim.AdamW(module.parameters(), 2e-3, weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=steps)
        for _ in range(steps):
            images, classes, _ = draw(32, CLASSES, generator)
            optimiser.zero_grad()
            F.cross_entropy(module(images), classes).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimiser.step()
            schedule.step()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(module.state_dict(), path)
    module.load_state_dict(torch.load(path))
    return module.eval()


def pointing(maps: bicam.Explanation | Tensor, masks: Tensor) -> str:
    boxes = masks.any(1, keepdim=True) & masks.any(2, keepdim=True)
    shares = (bicam.localization(maps, target)["pointing"].mean() for target in (masks, boxes))
    return "{:.0%} ({:.0%})".format(*shares)


def main(options: argparse.Namespace) -> None:
    images, classes, masks = draw(
        options.images, SHAPES, torch.Generator().manual_seed(1000 + options.seed)
    )
    titles = [f"`{method}`" for method in options.methods]
    print(
        f"| Kind | Accuracy | Map | {' | '.join(titles)} | Centre |\n|{'---|' * (len(titles) + 4)}"
    )
    for kind in options.kinds or MEMBERS:
        module, maps = trained(kind, options.seed), []
        for name, settings in map(parse_method, options.methods):
            result = bicam.explain(module, images, target=classes, method=name, **settings)
            maps.append(result)
        grid = tuple(maps[0].values.shape[2:])
        maps.append(control_map("centre", grid, "", 0).expand(len(images), -1, -1))
        accuracy = (result.logits.argmax(1) == classes).float().mean()
        cells = [MEMBERS[kind][0], f"{accuracy:.0%}", "{} x {}".format(*grid)]
        print(f"| {' | '.join(cells + [pointing(each, masks) for each in maps])} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=", ".join(MEMBERS))
    parser.add_argument(
        "--methods", nargs="+", default=["bicam+", "bicam+:fine=false,direct=false", "bicam"]
    )
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--seed", type=int, default=2, help="0 and 1 were used for tuning")
    main(parser.parse_args())
