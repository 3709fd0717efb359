"""Each key's cell, against where a change to the pixels really reaches it."""

import pytest
import timm
import torch
import transformers as tf
import zoo
from hypothesis import given
from hypothesis import strategies as st
from timm.models import maxxvit
from timm.models.mvitv2 import MultiScaleVit, MultiScaleVitCfg
from timm.models.nest import Nest
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from torch import nn

import bicam
from bicam.explanation import model_structure
from bicam.images import Inputs
from bicam.tracing import Pass, PassOptions

TWO = {"depths": (1, 1), "num_heads": (2, 2)}


def small(name, **options):
    return lambda: timm.create_model(name, num_classes=7, **options)


def max_vit():
    window = maxxvit.MaxxVitTransformerCfg(dim_head=8, window_size=(2, 2), grid_size=(2, 2))
    config = maxxvit.MaxxVitCfg((16, 16), (1, 1), ("C", "M"), 8, transformer_cfg=window)
    config.conv_cfg.attn_layer = ""
    return maxxvit.MaxxVit(config, img_size=64)


FAMILIES = {
    "pooled keys": lambda: PyramidVisionTransformerV2(
        **TWO, embed_dims=(16, 16), sr_ratios=(4, 2), mlp_ratios=(1, 1)
    ),
    "grid attention": max_vit,
    "class attention": small("cait_xxs24_224", img_size=64, embed_dim=16, depth=2, num_heads=2),
    "gated positions": small("convit_tiny", img_size=64, embed_dim=4, depth=2, local_up_to_layer=1),
    "pooled queries": lambda: MultiScaleVit(
        MultiScaleVitCfg((1, 1), 16, 2, stride_q=((1, 1), (2, 2))), (64, 64)
    ),
    "unrolled": small("hiera_tiny_224", img_size=(64, 64), embed_dim=8, stages=(1, 1, 1, 1)),
    "five axes": lambda: Nest(64, embed_dims=(8, 8, 8), depths=(1, 1, 1), num_heads=(2, 2, 2)),
    "unfolded pixels": lambda: tf.MobileViTForImageClassification(
        tf.MobileViTConfig(hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8] * 7, output_stride=8)
    ),
    "shifted windows": lambda: zoo.hf("Swin"),
}


class Held(Pass):
    """Attention gives zeros, so that it mixes nothing, and each site's `V` is kept."""

    def attend_at(self, site, attention):
        self.keep_layer(site, attention)
        return torch.zeros_like(attention.output())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_change_in_one_corner_reaches_the_keys_that_lie_there(family):
    torch.manual_seed(0)
    model, image = bicam.load(zoo.lively(FAMILIES[family]())), torch.randn(1, 3, 64, 64)
    changed = image.clone()
    changed[..., 3:15, 34:46] += torch.randn(3, 12, 12)
    structure, values = model_structure(model, Inputs(image), "bicam"), []
    for pixels in (image, changed):
        held = Held(structure, PassOptions(lambda attention: attention.values()))
        with model.frozen():
            held.run(lambda pixels=pixels: model(pixels))
        values.append([layer.kept for layer in held.layers])
    for site, before, after in zip(structure.sites, *values, strict=True):
        moved = site.paint((after - before).square().sum((1, 3)))[0]
        for axis, shares, centre in zip(
            site.grid, (moved.sum(1), moved.sum(0)), (9, 40), strict=True
        ):
            assert axis.start - axis.before <= 0 < 64 <= axis.end + axis.after
            found = shares @ (torch.arange(axis.cells) + 0.5) * axis.pitch / shares.sum()
            assert abs(found - centre) <= 6 + axis.pitch
    for method in ("bicam", "bicam+"):
        both = bicam.explain(model, torch.cat([changed, image]), classes=[0, 1], method=method)
        zoo.assert_same(
            both.values[1, 1],
            bicam.explain(model, image, target=1, method=method).values[0, 0],
            1e-3,
        )


class OneAttention(nn.Module):
    def __init__(self, stem):
        super().__init__()
        self.stem, self.head = stem, nn.Linear(4, 3)

    def forward(self, x):
        tokens = self.stem(x).flatten(2).mT
        return self.head(((tokens @ tokens.mT).softmax(-1) @ tokens).mean(1))


@given(st.integers(1, 7), st.integers(0, 4), st.integers(0, 5), st.integers(30, 50))
def test_the_grid_is_centred_on_the_patches(stride, overlap, cropped, width):
    kernel = stride + overlap
    stem = nn.Sequential(nn.ZeroPad2d((-cropped, 0, 0, 0)), nn.Conv2d(3, 4, kernel, stride))
    result = bicam.explain(OneAttention(stem), torch.randn(3, 30, width))
    columns, grid = (width - cropped - kernel) // stride + 1, result.geometry[0].grid
    assert (result.values.shape[3], grid.width) == (columns, pytest.approx(columns * stride))
    assert grid.left + stride / 2 == pytest.approx(cropped + kernel / 2)
