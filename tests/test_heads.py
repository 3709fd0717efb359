"""What a head does to the gradient: norms, rounding, quantised layers, or no head at all."""

import plain
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as tf
import zoo
from torch import nn
from zoo import Wrapper, assert_same

import bicam

UNITS = {
    "normalize": lambda x: F.normalize(x, dim=-1),
    "norm": lambda x: x / x.norm(dim=-1, keepdim=True),
    "linalg": lambda x: x / (torch.linalg.norm(x, dim=1)[:, None] + 1e-8),
    "root of squares": lambda x: x / x.pow(2).sum(1, keepdim=True).clamp(min=1e-12).sqrt(),
    "power": lambda x: x * (x * x).sum(1, keepdim=True) ** -0.5,
    "rsqrt": lambda x: x.square().sum(1, keepdim=True).rsqrt() * x,
    "reciprocal": lambda x: x * (1 / x.norm(dim=1, keepdim=True)),
    "detached": lambda x: x / x.norm(dim=1, keepdim=True).detach(),
    "in place": lambda x: x.clone().div_(x.norm(dim=1, keepdim=True).expand_as(x)),
}


def anchors(self):
    return F.normalize(self.head.weight, dim=1)


HEADS = {name: lambda s, x, u=unit: u(x) @ anchors(s).T for name, unit in UNITS.items()} | {
    "cosine_similarity": lambda s, x: F.cosine_similarity(x[:, None], s.head.weight, dim=-1),
    "after the product": lambda s, x: x @ anchors(s).T / x.norm(dim=1, keepdim=True),
}


@pytest.fixture
def image():
    return zoo.build()[1][:1]


def with_head(head):
    return Wrapper(lambda s, x: head(s, s.backbone(x)))


@pytest.mark.parametrize("head", HEADS)
def test_a_cosine_head_holds_its_norm_however_it_is_written(head, image):
    length = with_head(lambda s, x: x)(image).norm().item()
    cosine, held = with_head(HEADS[head]), with_head(lambda s, x: x / length @ anchors(s).T)
    for method in ("bicam+", "bicam", "agcam", "libragrad"):
        got, wanted = (bicam.explain(m, image, target=2, method=method) for m in (cosine, held))
        assert_same(got.values, wanted.values)


@pytest.mark.parametrize(
    "head",
    [
        lambda s, x: -(x[:, None] - s.head.weight).norm(dim=-1),
        lambda s, x: 1 / (1 + torch.cdist(x, s.head.weight)),
        lambda s, x: s.head(x) / (2 + s.head(x)[:, :1].abs()),
        lambda s, x: s.head(x) * s.head(x).flip(1).sigmoid(),
        lambda s, x: s.head(x).softmax(1) @ s.head.weight[:, :7],
    ],
    ids=["distance", "closeness", "ratio", "product", "expectation"],
)
def test_what_is_no_norm_keeps_its_gradient(head, image):
    module = with_head(head)
    model = bicam.load(module, task="regression")
    pull = torch.func.grad(lambda x: head(module, x)[0, 3])(module.backbone(image).detach())
    linear = bicam.load(with_head(lambda s, x: x @ pull.detach().T), task="regression")
    for method in ("bicam", "bicam+"):
        got = bicam.explain(model, image, target=3, method=method)
        assert_same(got.values, bicam.explain(linear, image, method=method).values)


@pytest.mark.parametrize(
    "rounded", [lambda x: x + ((x * 64).round() / 64 - x).detach(), lambda x: (x * 64).round() / 64]
)
def test_simulated_quantisation_passes_the_gradient(rounded, image):
    result = bicam.explain(
        with_head(lambda s, x: s.head(rounded(x))), image, target=1, method="bicam"
    )
    assert_same(result.values[0, 0], plain.bicam(with_head(lambda s, x: s.head(x)), image[0], 1))


def with_activation(function):
    module = zoo.build()[0]
    module.blocks[1].mlp.act = zoo.Through(function)
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: torch.ao.quantization.quantize_dynamic(zoo.build()[0], {"blocks.2.mlp.fc2"}),
            r"blocks\.2\.mlp\.fc2 .* is quantised",
        ),
        (lambda: torch.ao.quantization.quantize_dynamic(zoo.build()[0]), "qkv .* is quantised"),
        (
            lambda: with_activation(lambda x: torch.from_numpy(x.detach().numpy().clip(0))),
            r"blocks\.1\.mlp\.act .* NumPy",
        ),
        (lambda: with_activation(lambda x: x.to(torch.int8).float()), r"mlp\.act .* quantised"),
    ],
)
def test_a_layer_that_passes_no_gradient_is_named(build, message, image):
    with pytest.raises(bicam.BicamError, match=message):
        bicam.explain(build(), image)


class Features(nn.Module):
    def __init__(self, inner, pick=lambda output: output):
        super().__init__()
        self.inner, self.pick = inner, pick

    def forward(self, x):
        return self.pick(self.inner(x))


def clip_tower():
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    return tf.CLIPVisionModelWithProjection(tf.CLIPVisionConfig(**sizes, image_size=32))


SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}


@pytest.mark.parametrize(
    "build",
    [
        lambda: Features(zoo.timm_vit(num_classes=0, img_size=32)),
        lambda: Features(zoo.timm_vit(num_classes=0, img_size=32, global_pool="avg")),
        lambda: Features(zoo.timm_vit("vit_base_patch16_siglip_224", num_classes=0, img_size=32)),
        lambda: Features(zoo.timm_vit(img_size=32), F.normalize),
        lambda: Features(clip_tower(), lambda output: output.image_embeds),
        lambda: timm.create_model("vit_base_patch16_clip_224.openai", **SMALL),
        lambda: timm.create_model("eva02_base_patch16_clip_224", **SMALL),
    ],
)
def test_an_embedding_is_not_taken_for_classes(build):
    module, image = zoo.lively(build()), torch.randn(1, 3, 32, 32)
    with pytest.raises(bicam.BicamError, match="returns an embedding"):
        bicam.explain(module, image)
    result = bicam.explain(bicam.load(module, task="regression"), image, target=5)
    assert_same(result.scores, module(image)[:, 5:6].detach())


@pytest.mark.parametrize(
    "build",
    [
        lambda: Features(zoo.timm_vit(num_classes=24)),
        lambda: zoo.timm_vit(num_classes=512),
        lambda: zoo.timm_vit("vit_base_patch16_clip_224.openai"),
        lambda: Wrapper(lambda s, x: s.head(s.backbone.forward_features(x)).mean(1)),
    ],
)
def test_a_classifier_is_not_taken_for_an_embedding(build, image):
    module = zoo.lively(build())
    assert_same(bicam.explain(module, image).probabilities, module(image).softmax(1).detach())
