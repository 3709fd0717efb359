"""Working in place, into `out=` or with named operands changes neither the output nor the map."""

import own
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from zoo import assert_same

import bicam


def statement(plain, change):
    """Overwrites `plain(u)` and drops what the call returns."""

    def activation(u):
        h = plain(u)
        change(h, u)
        return h

    return activation


def swiglu(u):
    return F.silu(u) * u


def quick_gelu(u):
    return u.sigmoid() * u


def unit(u):
    return u / u.norm(dim=-1, keepdim=True)


PAIRS = {
    "mul_": (swiglu, statement(F.silu, lambda h, u: h.mul_(u))),
    "*=": (swiglu, statement(F.silu, lambda h, u: h.__imul__(u))),
    "a gate's mul_": (quick_gelu, statement(torch.sigmoid, lambda h, u: h.mul_(other=u))),
    "div_": (unit, statement(torch.clone, lambda h, u: h.div_(u.norm(dim=-1, keepdim=True)))),
    "add_": (lambda u: F.gelu(u) + u, statement(F.gelu, lambda h, u: h.add_(u))),
    "inplace": (F.silu, statement(torch.clone, lambda h, u: F.silu(h, inplace=True))),
    "round_": (torch.round, statement(torch.clone, lambda h, u: h.round_())),
    "out": (swiglu, statement(F.silu, lambda h, u: torch.mul(h, u, out=h))),
    "new out": (swiglu, lambda u: torch.mul(F.silu(u), u, out=torch.empty(0))),
    "named": (swiglu, lambda u: torch.mul(other=u, input=F.silu(u))),
    "named number": (lambda u: F.gelu(u) * 2, lambda u: torch.mul(F.gelu(input=u), other=2)),
    "alpha": (lambda u: F.gelu(u) + u * 2, lambda u: torch.add(F.gelu(u), u, alpha=2)),
    "named norm": (
        lambda u: F.layer_norm(u, [96]),
        lambda u: torch.layer_norm(input=u, normalized_shape=[96]),
    ),
}


def with_activation(function, pool):
    module = zoo.lively(zoo.timm_vit(global_pool=pool))
    for block in module.blocks:
        block.mlp.act = zoo.Through(function)
    return module


@pytest.mark.parametrize("pool", ["token", "avg"])
@pytest.mark.parametrize("pair", PAIRS)
def test_every_spelling_of_an_operation_gets_its_rule(pair, pool):
    modules, inputs = [with_activation(f, pool) for f in PAIRS[pair]], zoo.build()[1]
    for method in ("bicam+", "lrp" if pool == "token" else "libragrad"):
        plain, other = (bicam.explain(m, inputs, target=1, method=method) for m in modules)
        assert_same(other.logits, plain.logits)
        assert_same(other.values, plain.values, 5e-2 if method == "lrp" else 1e-4)


def gelu_by_tanh(x):
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * torch.pow(x, 3))))


def norm_by_variance(norm, x):
    scale = torch.rsqrt(x.var(-1, keepdim=True, unbiased=False) + norm.eps)
    return norm.bias + norm.weight * ((x - x.mean(-1, keepdim=True)) * scale)


@pytest.mark.parametrize("method", ["lrp", "libragrad"])
@pytest.mark.parametrize(
    ("norm", "gelu", "approximate"),
    [(own.layer_norm_by_hand, own.gelu_by_hand, "none"), (norm_by_variance, gelu_by_tanh, "tanh")],
)
def test_norms_and_gates_by_hand_are_like_the_librarys(norm, gelu, approximate, method):
    library, by_hand, inputs = own.ViT(), own.ViT(), zoo.build()[1]
    for first, second in zip(library.blocks, by_hand.blocks, strict=True):
        first.gelu, second.gelu, second.norm = nn.GELU(approximate), gelu, norm
    plain, other = (bicam.explain(m, inputs, method=method).values for m in (library, by_hand))
    assert_same(other, plain, 2e-3 if method == "lrp" else 1e-4)
