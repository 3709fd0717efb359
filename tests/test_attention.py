"""The same function gives the same map, however it is written."""

from functools import cache, partial

import own
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.jit._trace import trace  # Public only in the older releases that bicam supports.
from zoo import Wrapper, assert_same

import bicam

SHUFFLED = torch.randperm(24, generator=torch.Generator().manual_seed(0))
FORMS = {
    **{name: partial(own.ViT, partial(own.Block, kernel=k)) for name, k in own.KERNELS.items()},
    **{name: partial(own.ViT, patches=patches) for name, patches in own.PATCHES.items()},
    "norms and gates by hand": partial(own.ViT, partial(own.Block, by_hand=True)),
    "encoder layers": partial(own.ViT, partial(own.encoder_layer, batch_first=True)),
    "sequence first": partial(
        own.ViT, partial(own.encoder_layer, batch_first=False), sequence_first=True
    ),
    "returning weights": partial(
        own.ViT, lambda block: own.WithWeights(own.encoder_layer(block, True))
    ),
    "class token last": partial(own.ViT, position=24),
    "class token in the middle": partial(own.ViT, position=11),
    "shuffled patches": partial(own.ViT, order=SHUFFLED),
    "no block modules": own.Flat,
}
BASELINES = [
    "agcam",
    "attention",
    "rollout",
    "flow",
    "legrad",
    "cdam",
    "gradcam",
    "libragrad",
    "lrp",
]


@cache
def expected(method="bicam+", **settings):
    module, inputs = zoo.build()
    return bicam.explain(module, inputs, classes=[1, 4], method=method, **settings).values


@pytest.fixture
def inputs():
    return zoo.build()[1]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_takes_the_fast_path_to_the_same_map(form, inputs):
    module = FORMS[form]()
    for method in ("bicam", "bicam+"):
        result = bicam.explain(module, inputs, classes=[1, 4], method=method)
        assert_same(result.values, expected(method))
        assert result.fast_path
    assert_same(bicam.explain(module, inputs[1], target=4).values[0, 0], expected()[1, 1])


@pytest.mark.parametrize(
    "form", ["einsum", "heads before images", "sequence first", "class token in the middle"]
)
def test_the_other_methods_follow(form, inputs):
    module = FORMS[form]()
    others = [(name, {}) for name in BASELINES] + [("bicam+", {"thorough": True})]
    others += [("beyond-intuition", {"steps": 2, "variant": v}) for v in ("head", "token")]
    for method, settings in others:
        result = bicam.explain(module, inputs, classes=[1, 4], method=method, **settings)
        assert_same(result.values, expected(method, **settings), 5e-2 if method == "lrp" else 1e-4)


def test_a_method_that_needs_blocks_says_so(inputs):
    with pytest.raises(bicam.BicamError, match="between blocks"):
        bicam.explain(own.Flat(), inputs, method="libragrad")


def test_one_own_block_among_a_librarys_counts(inputs):
    module = zoo.build()[0]
    module.blocks[2] = own.Block(module.blocks[2], own.by_einsum)
    assert_same(bicam.explain(module, inputs, classes=[1, 4]).values, expected())


def around(function, **options):
    return Wrapper(lambda s, x: function(lambda y: s.head(s.backbone(y)), x), **options)


def heat(module, inputs):
    return bicam.explain(module, inputs, target=1).heatmap(-1)


@pytest.mark.parametrize(
    ("there", "back"),
    [
        (lambda x: x.flip(-1), lambda heat: heat.flip(-1)),
        (lambda x: x.flip(-2, -1), lambda heat: heat.flip(-2, -1)),
        (lambda x: x.rot90(1, (-2, -1)), lambda heat: heat.rot90(-1)),
        (lambda x: x[..., 3:35, 9:57], lambda heat: F.pad(heat, (9, 7, 3, 5))),
        (lambda x: F.pad(x, (3, 2, 5, 1)), lambda heat: heat[5:-1, 3:-2]),
        (lambda x: F.pad(x, (3, 2, 5, 1), "reflect"), lambda heat: heat[5:-1, 3:-2]),
    ],
    ids=["mirror", "half turn", "quarter turn", "crop", "pad", "reflect"],
)
def test_what_a_forward_does_to_its_input_is_undone(there, back):
    shape = back(torch.zeros(32, 48)).shape
    inputs = torch.randn(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    plain = heat(around(lambda f, x: f(x)), there(inputs))
    assert_same(heat(around(lambda f, x: f(there(x))), inputs), back(plain))


def test_patches_that_are_all_padding_have_no_cell(inputs):
    module = around(lambda f, x: f(F.pad(x, (0, 0, 8, 8))), img_size=48)
    whole = bicam.explain(
        around(lambda f, x: f(x), img_size=48), F.pad(inputs, (0, 0, 8, 8)), method="bicam"
    )
    assert_same(bicam.explain(module, inputs, method="bicam").values, whole.values[:, :, 1:-1])


@pytest.mark.parametrize("by_convolution", [True, False])
def test_a_spectrogram_with_overlapping_patches(by_convolution):
    def forward(self, x):
        embed = self.backbone.patch_embed.proj
        if by_convolution:
            tokens = F.conv2d(x, embed.weight, stride=10).flatten(2).mT
        else:
            tokens = F.unfold(x, 16, stride=10).mT @ embed.weight.flatten(1).T
        tokens = torch.cat([self.backbone.cls_token.expand(len(x), -1, -1), tokens], 1)
        return self.head(self.backbone.blocks(tokens)[:, 0])

    module = Wrapper(forward, patch_size=16, in_chans=1, depth=1)
    image = torch.zeros(1, 128, 1024)
    image[:, 56:60, 706:710] = 9  # Only patch (5, 70) holds this.
    result = bicam.explain(module, image, method="attention")
    assert result.values.shape == (1, 1, 12, 101)
    assert result.geometry[0].grid == pytest.approx((3, 3, 120, 1010))
    assert result.geometry[0].seen == pytest.approx((0, 0, 126, 1016), abs=1e-3)
    odd = (result.values - result.values.median()).abs()[0, 0]
    assert (odd > 0.01 * odd.max()).nonzero().tolist() == [[5, 70]]


@pytest.mark.parametrize(
    "forward",
    [
        lambda f, x: (f(x) + f(x.flip(3))) / 2,
        lambda f, x: sum(f(torch.cat([x, x.flip(3)])).chunk(2)) / 2,
        lambda f, x: f(torch.stack([x, x.flip(3)], 1).flatten(0, 1)).unflatten(0, (-1, 2)).mean(1),
    ],
    ids=["twice", "joined", "interleaved"],
)
def test_flip_averaging_gives_the_mean_of_the_two_maps(forward, inputs):
    once = partial(bicam.explain, around(lambda f, x: f(x)), target=2, method="bicam")
    both = bicam.explain(around(forward), inputs, target=2, method="bicam").values
    assert_same(both, (once(inputs).values + once(inputs.flip(3)).values.flip(3)) / 2)


class Ensemble(nn.ModuleList):
    def forward(self, x):
        return sum(member(x) for member in self)


def test_each_member_of_an_ensemble_counts_with_its_own_layers_and_grid(inputs):
    members = zoo.lively(zoo.timm_vit(depth=6)), zoo.lively(zoo.timm_vit(patch_size=16), 1)
    fine, coarse = (bicam.explain(m, inputs, target=2, method="bicam").values for m in members)
    result = bicam.explain(Ensemble(members), inputs, target=2, method="bicam")
    assert_same(result.values, fine + F.interpolate(coarse, scale_factor=2) / 4)


class WithText(nn.Module):
    """A causal text tower, then attention over its tokens and the image's one vector."""

    def __init__(self):
        super().__init__()
        self.words, self.image = nn.Embedding(9, 24), zoo.timm_vit(num_classes=0)
        self.text = nn.TransformerEncoderLayer(24, 2, 48, batch_first=True)
        self.fusion, self.head = nn.MultiheadAttention(24, 2, batch_first=True), nn.Linear(24, 7)
        zoo.lively(self)

    def fused(self, vector, ids):
        later = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        tokens = torch.cat([vector[:, None], self.text(self.words(ids), later, ids == 0)], 1)
        return self.fusion(tokens[:, 1:2], tokens, tokens, average_attn_weights=False)

    def forward(self, x, ids):
        return self.head(self.fused(self.image(x), ids)[0][:, 0])


def test_attention_that_sees_no_places_hands_the_gradient_on_through_its_values(inputs):
    module, ids = WithText(), torch.tensor([[3, 1, 4, 0]])
    result = bicam.explain(module, inputs[:1], inputs={"ids": ids}, target=2, method="bicam")
    assert_same(result.logits, module(inputs[:1], ids).detach())
    share = module.fused(module.image(inputs[:1]), ids)[1][0, :, 0, 0].detach()
    to_values, fusion = module.fusion.in_proj_weight[48:], module.fusion
    module.image.head = nn.Linear(24, 7)
    weight = module.head.weight @ fusion.out_proj.weight * share.repeat_interleave(12) @ to_values
    module.image.head.weight.data = weight.detach()
    assert_same(
        result.values, bicam.explain(module.image, inputs[:1], target=2, method="bicam").values
    )


def test_the_probe_runs_once_for_each_shape_and_takes_few_passes():
    module, images = zoo.lively(zoo.timm_vit(dynamic_img_size=True)), []
    module.patch_embed.register_forward_pre_hook(lambda _, args: images.append(len(args[0])))
    for shape, count in (((32, 48), 1), ((32, 48), 4), ((16, 16), 1), ((32, 48), 1)):
        bicam.explain(module, torch.randn(count, 3, *shape))
    assert images == [2, 1, 1, 4, 2, 1, 1, 1]


def test_a_model_for_one_image_at_a_time(inputs):
    module = around(lambda f, x: f(x.view(1, 3, 32, 48)))
    plain = bicam.explain(around(lambda f, x: f(x)), inputs)
    assert_same(bicam.explain(module, inputs, batch_size=1).values, plain.values)
    with pytest.raises(bicam.BicamError, match="failed on an input"):
        bicam.explain(module, inputs)


def test_a_table_cached_under_inference_mode(inputs):
    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.linspace(1, 2, 24)
        return self.head(self.backbone(x) * self.table)

    module = Wrapper(forward)
    with torch.inference_mode():
        module(inputs)
    assert_same(
        bicam.explain(module, inputs).values, bicam.explain(Wrapper(forward), inputs).values
    )


def pruning(self, x):
    tokens = self.backbone._pos_embed(self.backbone.patch_embed(x))
    best = tokens.norm(dim=-1).topk(12).indices[..., None].expand(-1, -1, 24)
    return self.head(self.backbone.blocks(tokens.gather(1, best)).mean(1))


def exiting_early(self, x):
    tokens = self.backbone._pos_embed(self.backbone.patch_embed(x))
    return self.head(self.backbone.blocks[: 2 + bool(x.min() < 0)](tokens)[:, 0])


def by_sums(q, k, v):
    return ((q @ k.mT).softmax(-1)[..., None] * v[:, :, None]).sum(3)


def over_channels(q, k, v):
    return own.by_matmul(q.mT, k.mT, v.mT).mT


def last_block(kernel):
    module = zoo.build()[0]
    module.blocks[2] = own.Block(module.blocks[2], kernel)
    return module


def video():
    import transformers

    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.VideoMAEForVideoClassification(transformers.VideoMAEConfig(**sizes))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 32, 32), nn.Flatten()), "not CNNs"),
        (video, "videos or volumes"),
        (lambda: own.ViT(partial(own.Block, kernel=over_channels)), "only over channels"),
        (lambda: last_block(by_sums), "blocks.2 .* not followed by a matrix product"),
        (lambda: Wrapper(pruning), "picks its tokens by their content"),
        (lambda: Wrapper(exiting_early), "depends on what an image shows"),
        (lambda: around(lambda f, x: f(torch.fft.fft(x).real)), "uses _fft"),
        (lambda: around(lambda f, x: f(torch.from_numpy(x.numpy()))), "NumPy"),
        (lambda: around(lambda f, x: f(x + x.flip(3))), "no regular grid"),
        (lambda: around(lambda f, x: f(x[..., :16]) + f(x[..., 32:]), img_size=(32, 16)), "crops"),
        (lambda: trace(zoo.build()[0], zoo.build()[1]), "TorchScript"),
    ],
)
def test_a_refusal_names_the_true_cause(build, message, inputs):
    with pytest.raises(bicam.BicamError, match=message):
        bicam.explain(build(), inputs)


def test_a_video_tensor_is_refused():
    with pytest.raises(bicam.BicamError, match="videos or volumes"):
        bicam.explain(zoo.build()[0], torch.zeros(1, 3, 4, 32, 48))


def test_too_many_tokens_are_refused_before_any_attention():
    module = zoo.timm_vit(patch_size=1, dynamic_img_size=True)
    with pytest.raises(bicam.BicamError, match="20001 tokens"):
        bicam.explain(module, torch.zeros(3, 100, 200))
