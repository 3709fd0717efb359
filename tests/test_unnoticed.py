"""Attention in an unusual form gives the usual map, or a refusal with the true cause."""

from functools import partial

import own
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.jit._script import script  # Public only in the older releases that bicam supports.
from zoo import Wrapper, assert_same

import bicam

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def with_sink(q, k, v):
    return F.pad(scores(q, k), (0, 1), value=-1e4).softmax(-1)[..., :-1] @ v


def with_names(q, k, v):
    return torch.matmul(input=torch.softmax(input=scores(q, k), dim=-1), other=v)


def into_a_buffer(q, k, v):
    return torch.matmul(scores(q, k).softmax(-1), v, out=torch.empty(v.shape))


def normalised_late(q, k, v):
    weights = scores(q, k).exp()
    return weights @ v / weights.sum(-1, True)


def in_chunks(q, k, v):
    return torch.cat([own.by_matmul(chunk, k, v) for chunk in q.split(13, 2)], 2)


def one_by_one(q, k, v):
    each = zip(*(x.flatten(0, 1) for x in (q, k, v)), strict=True)
    return torch.stack([own.by_matmul(*parts) for parts in each]).view(q.shape)


def keys_in_two_parts(q, k, v):
    weights = scores(q, k).softmax(-1)
    return weights[..., :1] @ v[:, :, :1] + weights[..., 1:] @ v[:, :, 1:]


def pooled_keys_by_sums(q, k, v):
    return (scores(q, k[:, :, ::2]).softmax(-1)[..., None] * v[:, :, None, ::2]).sum(3)


def one_block(kernel):
    module = zoo.build()[0]
    module.blocks[1] = own.Block(module.blocks[1], kernel)
    return module


def all_blocks(kernel):
    return own.ViT(partial(own.Block, kernel=kernel))


@pytest.mark.parametrize("build", [one_block, all_blocks])
@pytest.mark.parametrize("kernel", [with_sink, with_names, into_a_buffer])
def test_the_usual_map(kernel, build):
    plain, inputs = zoo.build()
    assert_same(bicam.explain(build(kernel), inputs).values, bicam.explain(plain, inputs).values)


@pytest.mark.parametrize("build", [one_block, all_blocks])
@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (normalised_late, "first be divided by their sum"),
        (in_chunks, "queries in chunks"),
        (one_by_one, "one image at a time"),
        (keys_in_two_parts, "not followed by a matrix product"),
        (pooled_keys_by_sums, "not followed by a matrix product"),
    ],
)
def test_the_true_cause(kernel, cause, build):
    with pytest.raises(bicam.BicamError, match=rf"layer blocks\.\d .*{cause}"):
        bicam.explain(build(kernel), zoo.build()[1])


@pytest.mark.parametrize("runs", [0, 4])
@pytest.mark.parametrize("form", ["function", "fused", "explicit"])
def test_torchscript_among_plain_blocks_even_once_it_is_optimised(form, runs):
    module, inputs = zoo.build()
    if form == "function":
        module = one_block(script(own.by_matmul))
    else:
        module.blocks[1].attn.fused_attn = form == "fused"
        module.blocks[1] = script(module.blocks[1])
    for _ in range(runs):
        module(inputs[:2])
    for _ in range(3):
        with pytest.raises(bicam.BicamError, match="TorchScript"):
            bicam.explain(module, inputs)


POOLS = [
    lambda weights, tokens: (weights * tokens).sum(1),
    lambda weights, tokens: torch.bmm(weights.mT, tokens)[:, 0],
    lambda weights, tokens: torch.einsum("bn,bnd->bd", weights[..., 0], tokens),
]
SCORERS = {
    "linear": lambda w, t: t @ w[:1].T,
    "gated": lambda w, t: F.linear(F.linear(t, w).tanh() * F.linear(t, -w).sigmoid(), w[:1, :7]),
}


@pytest.mark.parametrize("method", ["bicam", "bicam+"])
@pytest.mark.parametrize("scorer", SCORERS)
def test_pooling_by_learned_weights_is_a_head_however_it_is_written(scorer, method):
    def forward(self, x, pool):
        tokens = self.backbone.forward_features(x)[:, 1:]
        return self.head(pool(SCORERS[scorer](self.head.weight, tokens).softmax(1), tokens))

    modules = (Wrapper(lambda s, x, pool=pool: forward(s, x, pool)) for pool in POOLS)
    first, *rest = (bicam.explain(m, zoo.build()[1], method=method).values for m in modules)
    for values in rest:
        assert_same(values, first)


def test_a_cnn_with_such_a_head_is_told_that_it_has_no_attention():
    class Pooled(nn.Conv2d):
        def forward(self, x):
            tokens = super().forward(x).flatten(2).mT
            return POOLS[1](F.linear(tokens, torch.ones(1, 7)).softmax(1), tokens)

    with pytest.raises(bicam.BicamError, match="only pools by learned weights"):
        bicam.explain(Pooled(3, 7, 8, 8), zoo.build()[1])


def test_a_final_softmax_of_a_bilinear_head_is_no_attention():
    def logits(self, x):
        tokens = self.backbone.forward_features(x)
        return (tokens[:, :1] @ tokens[:, 1:8].mT)[:, 0] / 24

    squashed = Wrapper(lambda s, x: logits(s, x).softmax(-1))
    maps = (bicam.explain(m, zoo.build()[1]).values for m in (squashed, Wrapper(logits)))
    assert_same(*maps)


def test_text_embeddings_that_were_kept_with_their_graph_are_constants():
    tower = nn.TransformerEncoderLayer(24, 2, 48, 0.0, batch_first=True)
    texts = tower(torch.randn(7, 5, 24))[:, 0]
    modules = (Wrapper(lambda s, x, t=t: s.backbone(x) @ t.T) for t in (texts, texts.data))
    assert_same(*(bicam.explain(m, zoo.build()[1]).values for m in modules))


@pytest.mark.parametrize("fused", [True, False])
def test_an_attention_pool_stays_a_site(fused):
    module, inputs = zoo.lively(zoo.timm_vit(global_pool="map")), zoo.build()[1]
    module.attn_pool.fused_attn = fused
    assert bicam.explain(module, inputs).fast_path


@pytest.mark.parametrize("mix", [F.linear, partial(torch.einsum, "bqkh,gh->bqkg")])
def test_class_attention_with_talking_heads_stays_a_site(mix):
    def forward(self, x):
        tokens = self.backbone.forward_features(x)
        parts = self.backbone.blocks[0].attn.qkv(tokens).unflatten(2, (6, 12)).transpose(1, 2)
        _, k, v = parts.chunk(3, 1)
        heads_last = scores(self.head.weight[0].view(2, 1, 12), k).movedim(1, -1)
        weights = mix(heads_last, torch.eye(2) + 0.5).movedim(-1, 1).softmax(-1)
        return self.head((weights @ v).flatten(1))

    assert bicam.explain(Wrapper(forward), zoo.build()[1]).fast_path
