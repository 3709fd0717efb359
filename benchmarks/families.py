"""Which model families bicam explains, as Markdown: python benchmarks/families.py [NAME...]

Each is a small member with random weights, so nothing is downloaded. A family counts if `bicam`
and `bicam+` give its own logits and a map that is not flat, and a batch gives single calls' maps.
open_clip and vit-pytorch are included where they are installed.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import timm
import torch
import transformers as tf
from torch import nn

import bicam
from bicam.explanation import model_structure
from bicam.images import Inputs

TIMM = {
    "ViT": "vit_tiny_patch16_224",
    "DeiT": "deit_tiny_distilled_patch16_224",
    "DeiT3": "deit3_small_patch16_224",
    "FlexiViT": "flexivit_small",
    "Hybrid ViT": "vit_tiny_r_s16_p8_224",
    "DINOv2": "vit_small_patch14_reg4_dinov2",
    "DINOv3": "vit_small_patch16_dinov3",
    "CLIP": "vit_xsmall_patch16_clip_224",
    "SigLIP": "vit_base_patch16_siglip_224",
    "BEiT": "beit_base_patch16_224",
    "Eva": "eva02_tiny_patch14_224",
    "Swin": "swin_tiny_patch4_window7_224",
    "SwinV2": "swinv2_tiny_window8_256",
    "RelPos": "vit_relpos_small_patch16_224",
    "NaFlex": "naflexvit_base_patch16_gap",
    "CaiT": "cait_xxs24_224",
    "XCiT": "xcit_nano_12_p16_224",
    "PiT": "pit_ti_224",
    "PVTv2": "pvt_v2_b0",
    "Twins": "twins_svt_small",
    "LeViT": "levit_128s",
    "MaxViT": "maxvit_pico_rw_256",
    "CoAtNet": "coatnet_nano_rw_224",
    "DaViT": "davit_tiny",
    "Hiera": "hiera_tiny_224",
    "MViTv2": "mvitv2_tiny",
    "TinyViT": "tiny_vit_5m_224",
    "EfficientFormer": "efficientformer_l1",
    "FastViT": "fastvit_sa12",
    "MobileViT": "mobilevit_xxs",
    "CrossViT": "crossvit_tiny_240",
    "ConViT": "convit_tiny",
    "GCViT": "gcvit_xxtiny",
    "NesT": "nest_tiny",
    "Visformer": "visformer_tiny",
    "SAM's ViT": "samvit_base_patch16_224",
    "VOLO": "volo_d1_224",
}
SHALLOW = {"DINOv2", "DINOv3", "SigLIP", "BEiT", "NaFlex", "SAM's ViT"}
TRANSFORMERS = (
    *("ViT", "DeiT", "Dinov2", "Beit", "CLIP", "Siglip", "Swin", "Swinv2", "Data2VecVision"),
    *("IJepa", "ViTMSN", "DonutSwin", "Cvt", "Hiera", "Pvt", "PvtV2", "Segformer", "MobileViT"),
    "Levit",
)
Family = tuple[str, str, Callable[[], nn.Module]]


def from_timm(family: str) -> nn.Module:
    options: dict[str, Any] = {"depth": 3} if family in SHALLOW else {}
    return timm.create_model(TIMM[family], num_classes=10, **options)


def from_transformers(family: str) -> nn.Module:
    config = getattr(tf, f"{family}Config")(num_labels=10)
    vision = getattr(config, "vision_config", config)
    if getattr(vision, "hidden_size", None) == 768 and not hasattr(vision, "depths"):
        vision.num_hidden_layers = 3
    return getattr(tf, f"{family}ForImageClassification")(config)


def from_open_clip() -> nn.Module:
    import open_clip

    return nn.Sequential(open_clip.create_model("ViT-S-16").visual, nn.Linear(384, 10))


def from_vit_pytorch(module: str, kind: str, **options: Any) -> nn.Module:
    sizes = {"image_size": 224, "patch_size": 16, "dim": 96, "depth": 3, "heads": 3, "mlp_dim": 192}
    build = getattr(__import__(f"vit_pytorch.{module}", fromlist=[kind]), kind)
    return build(num_classes=10, **sizes, **options)


def families() -> Iterator[Family]:
    for family in TIMM:
        yield "timm", family, partial(from_timm, family)
    for family in TRANSFORMERS:
        yield "transformers", family, partial(from_transformers, family)
    for name in ("vit_b_32", "swin_t", "swin_v2_t", "maxvit_t"):
        from torchvision.models import get_model

        yield "torchvision", name, partial(get_model, name, num_classes=10)
    if find_spec("open_clip"):
        yield "open_clip", "ViT", from_open_clip
    if find_spec("vit_pytorch"):
        yield "vit-pytorch", "ViT", partial(from_vit_pytorch, "vit", "ViT")
        yield "vit-pytorch", "SimpleViT", partial(from_vit_pytorch, "simple_vit", "SimpleViT")
        yield "vit-pytorch", "DeepViT", partial(from_vit_pytorch, "deepvit", "DeepViT")
        yield "vit-pytorch", "CaiT", partial(from_vit_pytorch, "cait", "CaiT", cls_depth=2)


def awake(module: nn.Module) -> nn.Module:
    """Many models start with branches or heads that are zero, and so with a flat map."""
    for weight in module.parameters():
        if weight.abs().max() < 1e-3:
            nn.init.normal_(weight, std=0.1 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    return module.eval()


def describe(module: nn.Module) -> list[str]:
    """The map's grid, what the head reads, and the path taken."""
    config = getattr(module, "pretrained_cfg", None) or {"input_size": (3, 224, 224)}
    images = torch.randn(2, *config["input_size"])
    with torch.no_grad():
        logits = getattr(output := module(images), "logits", output)
    for method in ("bicam", "bicam+"):
        both = bicam.explain(module, images, target=1, method=method)
        one = bicam.explain(module, images[1], target=1, method=method).values[0]
        if (both.logits - logits).abs().max() > 1e-3 * logits.abs().max():
            raise ValueError("other logits")
        if not one.std() > 0 or (both.values[1] - one).abs().max() > 1e-2 * one.abs().max():
            raise ValueError("a flat map, or another one in a batch")
    structure = model_structure(bicam.load(module), Inputs(images), "bicam")
    reads = "class token" if structure.rows else "attention pool" if structure.fast else "patches"
    sites = f"{len(structure.sites)} of {len(structure.calls)}"
    return ["{} x {}".format(*one.shape[1:]), sites, reads, "yes" if both.fast_path else ""]


def main(names: list[str]) -> None:
    print("| Library | Family | Map | Attention calls placed | The head reads | Fast path |")
    print("|---|---|---|---|---|---|")
    for library, family, build in families():
        if not names or {library, family} & set(names):
            torch.manual_seed(0)
            try:
                cells = describe(awake(build()))
            except ValueError as error:
                cells = [f"No: {error}", "", "", ""]
            print("| " + " | ".join([library, family, *cells]) + " |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
