"""The finer map of bicam+, with a term for each pixel."""

import numpy as np
import plain
import pytest
import timm
import torch
import torch.nn.functional as F
import zoo
from conftest import noise_photo
from zoo import assert_same

import bicam


class HeldWeights(plain.Recorder):
    def softmax(self, scores):
        return super().softmax(scores).detach()


def test_it_is_the_blurred_sum_of_both_terms():
    module = zoo.lively(zoo.timm_vit(global_pool="avg", img_size=56))
    image = torch.randn(3, 56, 56, generator=torch.Generator().manual_seed(0)).requires_grad_()
    record = HeldWeights(module, image, hold_norms=True)
    (gradient,) = torch.autograd.grad(record.logits[2], image, retain_graph=True)
    pixels = ((image - image.mean((1, 2), keepdim=True)) * gradient).sum(0).detach()
    layers = list(zip(record.layers, record.gradients(2, "O"), strict=True))
    for layer, at_output in layers[-round(2 * len(layers) / 3) :]:
        keys = torch.einsum("whij,whjd,whid->j", (layer.S / 2).softmax(-1), layer.V, at_output)
        pixels += plain.on_grid(keys, image).kron(torch.ones(8, 8)) / 64
    line = torch.exp(-(torch.arange(-14.0, 15) ** 2) / (2 * 1.5**2))
    kernel = line.outer(line) / line.sum() ** 2
    wanted = F.conv2d(4 * F.avg_pool2d(pixels[None], 2), kernel[None, None], padding=14)
    exact = {"balanced": False, "rivals": 0, "centring": 0}
    assert_same(
        bicam.explain(module, image.detach(), target=2, fine=True, **exact).values[0], wanted
    )


@pytest.mark.parametrize(
    ("name", "options", "cells"),
    [
        ("pvt_v2_b0", {"depths": (1, 1, 1, 1)}, (28, 42)),
        ("cait_xxs24_224", {"img_size": (64, 96), "depth": 2, "init_values": 1.0}, (28, 42)),
        ("vit_tiny_patch16_224", {"img_size": (64, 96), "depth": 2, "global_pool": "avg"}, (4, 6)),
    ],
)
def test_it_is_the_default_after_convolutions_and_class_attention(name, options, cells):
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=4, **options)
    assert bicam.explain(module, torch.randn(3, 64, 96)).values.shape[2:] == cells


def test_it_follows_a_crop_inside_the_model():
    module = zoo.lively(zoo.timm_vit(global_pool="avg", img_size=32))
    module.register_forward_pre_hook(lambda _, args: args[0][..., 64:])
    heat = np.abs(bicam.explain(module, torch.randn(3, 32, 96), fine=True).heatmap().numpy())
    assert heat.shape == (32, 96)
    assert heat[:, :56].sum() < 1e-3 * heat[:, 64:].sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_image_gets_the_right_gradient_through_a_batch_norm(dtype):
    torch.manual_seed(0)
    module = timm.create_model("xcit_nano_12_p16_224", num_classes=4, depth=1).to(dtype)
    model = bicam.load(module, preprocess=bicam.Preprocess((64, 64)))
    photos = [noise_photo(0, (64, 64))] * 2
    one, two = (bicam.explain(model, photos[:count]).values[0] for count in (1, 2))
    assert_same(one, two, 1e-3)
    one, two = (bicam.attack(model, photos[:n], "mi-fgsm", steps=1)[0].image for n in (1, 2))
    assert (np.asarray(one) == np.asarray(two)).mean() > 0.99
