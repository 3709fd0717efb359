"""Tiny random-weight models of every supported family."""

import timm
import torch
import transformers as tf
from timm.models.swin_transformer import SwinTransformer
from timm.models.swin_transformer_v2 import SwinTransformerV2
from torch import nn
from torchvision.models import swin_transformer as tv_swin
from torchvision.models.vision_transformer import VisionTransformer

import bicam

CLASSES = 7
NAMES = ["ant", "bee", "cat, kitty", "dog", "eel", "crane, bird", "crane, machine"]
PREPROCESS = bicam.Preprocess((32, 48), mean=(0.5,) * 3, std=(0.5,) * 3)


def timm_vit(name="vit_tiny_patch16_224", **options):
    options = {
        "img_size": (32, 48),
        "patch_size": 8,
        "embed_dim": 24,
        "depth": 3,
        "num_heads": 2,
        "num_classes": CLASSES,
    } | options
    return timm.create_model(name, **options)


def timm_swin(kind, size=(64, 96), **options):
    return kind(
        size,
        4,
        num_classes=CLASSES,
        embed_dim=12,
        depths=(2, 2, 2),
        num_heads=(2, 2, 2),
        window_size=4,
        **options,
    )


def hf(name, kernel="sdpa", head="ForImageClassification", **options):
    if "Swin" in name:
        shape = {
            "image_size": 128,
            "patch_size": 4,
            "embed_dim": 12,
            "depths": [2, 2, 2],
            "num_heads": [2, 2, 2],
            "window_size": 4,
        }
    else:
        shape = {
            "image_size": 32,
            "patch_size": 8,
            "hidden_size": 24,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
            "intermediate_size": 48,
        }
    if name in ("CLIP", "Siglip"):
        config = getattr(tf, f"{name}Config")(
            vision_config=shape, num_labels=CLASSES, attn_implementation=kernel
        )
    else:
        config = getattr(tf, f"{name}Config")(
            **shape | options, num_labels=CLASSES, attn_implementation=kernel
        )
    return getattr(tf, name + head)(config)


def torchvision_swin(**options):
    return tv_swin.SwinTransformer(
        [4, 4], 12, [2, 2, 2], [2, 2, 2], [4, 4], num_classes=CLASSES, **options
    )


def unfused(model):
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = not module.fused_attn
    return model


WIDE, SQUARE = (32, 48), (32, 32)
# name: (builder, input size, pooling)
FAMILIES = {
    "timm-vit": (timm_vit, WIDE, "token"),
    "timm-vit-explicit": (lambda: unfused(timm_vit()), WIDE, "token"),
    "timm-vit-mean": (lambda: timm_vit(global_pool="avg"), WIDE, "mean"),
    "timm-deit-distilled": (lambda: timm_vit("deit_tiny_distilled_patch16_224"), WIDE, "token"),
    "timm-deit3": (lambda: timm_vit("deit3_small_patch16_224"), WIDE, "token"),
    "timm-dinov2": (lambda: timm_vit("vit_small_patch14_dinov2"), WIDE, "token"),
    "timm-dinov2-registers": (lambda: timm_vit("vit_giant_patch14_reg4_dinov2"), WIDE, "token"),
    "timm-beit": (lambda: timm_vit("beit_base_patch16_224"), WIDE, "mean"),
    "timm-eva": (lambda: timm_vit("eva02_tiny_patch14_224"), WIDE, "mean"),
    "timm-eva-token": (
        lambda: timm_vit("eva02_tiny_patch14_224", global_pool="token"),
        WIDE,
        "token",
    ),
    "timm-clip": (lambda: timm_vit("vit_base_patch16_clip_quickgelu_224"), WIDE, "token"),
    "timm-siglip": (lambda: timm_vit("vit_base_patch16_siglip_224"), WIDE, "pool"),
    "timm-swin": (lambda: timm_swin(SwinTransformer), (64, 96), "windows"),
    "timm-swin-fused": (lambda: unfused(timm_swin(SwinTransformer)), (64, 96), "windows"),
    "timm-swin-padded": (lambda: timm_swin(SwinTransformer, (72, 104)), (72, 104), "windows"),
    "timm-swinv2": (lambda: timm_swin(SwinTransformerV2), (64, 96), "windows"),
    "torchvision-vit": (
        lambda: VisionTransformer(32, 8, 3, 2, 24, 48, num_classes=CLASSES),
        SQUARE,
        "token",
    ),
    "torchvision-swin": (torchvision_swin, (72, 104), "windows"),
    "torchvision-swinv2": (
        lambda: torchvision_swin(
            block=tv_swin.SwinTransformerBlockV2, downsample_layer=tv_swin.PatchMergingV2
        ),
        (64, 96),
        "windows",
    ),
    "hf-swinv2": (lambda: hf("Swinv2", "eager"), (72, 104), "windows"),
    "hf-deit-teacher": (
        lambda: hf("DeiT", head="ForImageClassificationWithTeacher"),
        SQUARE,
        "token",
    ),
    "hf-dinov2-registers": (lambda: hf("Dinov2WithRegisters", use_swiglu_ffn=True), WIDE, "both"),
    "hf-clip": (lambda: hf("CLIP"), SQUARE, "mean"),
}
for kernel in ("sdpa", "eager"):
    FAMILIES |= {
        f"hf-vit-{kernel}": (lambda k=kernel: hf("ViT", k), SQUARE, "token"),
        f"hf-deit-{kernel}": (lambda k=kernel: hf("DeiT", k), SQUARE, "token"),
        f"hf-dinov2-{kernel}": (lambda k=kernel: hf("Dinov2", k), WIDE, "both"),
        f"hf-beit-{kernel}": (
            lambda k=kernel: hf("Beit", k, use_relative_position_bias=True),
            SQUARE,
            "mean",
        ),
        f"hf-swin-{kernel}": (lambda k=kernel: hf("Swin", k), (72, 104), "windows"),
    }


def lively(module, seed=0):
    """Weights under which every layer, bias and scale matters."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim in (2, 4) and "table" not in name:
            parameter.data = noise / parameter[0].numel() ** 0.5
        else:
            is_scale = parameter.ndim == 1 and not name.endswith("bias")
            parameter.data = is_scale + 0.3 * noise
    return module.eval()


def build(family="timm-vit", images=2):
    builder, size, _ = FAMILIES[family]
    return lively(builder()), torch.randn(
        images, 3, *size, generator=torch.Generator().manual_seed(1)
    )


def small_model(seed=0):
    """A loaded model that takes photos. The commands reach it as `zoo:small_model`."""
    return bicam.load(lively(timm_vit(), seed), preprocess=PREPROCESS, labels=NAMES)


def logits(module, inputs):
    output = module(inputs)
    return getattr(output, "logits", output)


def assert_same(actual, expected, tolerance=1e-4):
    """Equal to within a share of the largest value, which must not be zero."""
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    assert actual.shape == expected.shape
    assert expected.abs().max() > 0
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Wrapper(nn.Module):
    """A user's own module: `function(self, inputs)` around a timm backbone."""

    def __init__(self, function, features=24, classes=CLASSES, **options):
        super().__init__()
        self.backbone, self.function = timm_vit(num_classes=0, **options), function
        self.head = nn.Linear(features, classes)
        lively(self)

    def forward(self, inputs):
        return self.function(self, inputs)
