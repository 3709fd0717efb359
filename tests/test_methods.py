"""Each method against a plain version of its formula, and the properties that users rely on."""

import plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from zoo import assert_same

import bicam
from bicam.methods import METHODS, parse_method


@pytest.mark.parametrize(
    "method", ["flow", "lrp", "cdam", "gradcam", "legrad", "libragrad", "reslrp"]
)
def test_a_baseline_matches_its_formula(method):
    module, inputs = zoo.build()
    module, inputs = module.double(), inputs.double()
    result = bicam.explain(module, inputs, classes=[0, 3], method=method)
    expected = getattr(plain, method)(module, inputs[1], 3)
    assert_same(result.values[1, 1], expected, 1e-2 if method == "lrp" else 1e-4)
    assert result.pnr.isnan().all() == (method not in ("cdam", "libragrad", "reslrp"))


def test_reslrp_is_the_same_for_attention_that_is_spelled_out():
    module, inputs = zoo.build()
    fused = bicam.explain(module, inputs, target=3, method="reslrp").values
    for block in module.blocks:
        block.attn.fused_attn = False
    assert_same(bicam.explain(module, inputs, target=3, method="reslrp").values, fused)


@pytest.mark.parametrize("method", [n for n, m in METHODS.items() if "rivals" in m.defaults])
def test_with_one_rival_its_full_share_is_the_contrast(method):
    module, inputs = zoo.build()
    module.head.bias.data[2:] -= 100
    module, inputs = module.double(), inputs.double()
    contrast = bicam.explain(module, inputs, target=1, versus=0, method=method).values
    assert_same(bicam.explain(module, inputs, target=1, method=method, rivals=1).values, contrast)


@pytest.mark.parametrize("variant", ["head", "token"])
def test_beyond_intuition_matches_its_formula(variant):
    module, inputs = zoo.lively(zoo.timm_vit(depth=6)), zoo.build()[1]
    result = bicam.explain(module, inputs, target=3, method="beyond-intuition", variant=variant)
    assert_same(result.values[1, 0], plain.beyond_intuition(module, inputs[1], 3, variant))


def test_the_terms_that_libragrad_is_tested_against_sum_to_the_logit():
    module, inputs = zoo.build()
    by_block, biases, logit = plain.libragrad_terms(module, inputs[0], 3)
    assert_same((by_block[0].sum() + biases.sum() + module.head.bias[3]).detach(), logit.detach())


@pytest.mark.parametrize(
    "family",
    [
        "timm-eva-token",
        "timm-clip",
        "timm-dinov2-registers",
        "hf-dinov2-registers",
        "torchvision-swinv2",
    ],
)
def test_the_balanced_rules_are_complete_on_gated_and_quick_activations(family):
    from bicam.images import Inputs
    from bicam.tracing import BALANCED, Flow, PassOptions, StepPass, gradients, structure_of

    module, inputs = zoo.build(family, images=1)
    model = bicam.load(module)
    with model.frozen() as modules:
        structure = structure_of(model, modules, Inputs(inputs))
        step_pass = StepPass(structure, PassOptions(flow=Flow.VALUES, rules=BALANCED))
        logit = step_pass.run(lambda: model(inputs))[0, 2]
    steps, first = [s for s in step_pass.steps if s.bias is not None], step_pass.layers[0].input
    of_first, *rest = gradients(logit, [first, *(step.output for step in steps)])
    total = (first * of_first).sum() + sum(
        (g @ s.bias).sum() for s, g in zip(steps, rest, strict=True)
    )
    assert_same(total.detach(), logit.detach(), 1e-3)


def plain_plus_terms(module, image, target, attend):
    """The attention's sum, and by layer each token's term and length."""
    run = plain.HandViT(module, image, attend, balanced=True)
    others = torch.cat([run.logits[:target], run.logits[target + 1 :]])
    score, attended = run.logits[target] - 0.7 * others.logsumexp(0), 0
    for n in run.layers[1:]:
        alpha, gradient = (n.S / 2).softmax(-1), plain.grad(score, n.O)
        for i in range(len(n.x) if module.global_pool == "avg" else 1):
            centred = n.V - 0.5 * (alpha[:, i, :, None] * n.V).sum(1, keepdim=True)
            attended += (alpha[:, i] * (centred * gradient[:, i, None]).sum(-1)).sum(0)
    tokens = [(n.result * plain.grad(score, n.result)).sum(1) for n in run.layers]
    lengths = [n.result.norm(dim=1) for n in run.layers]
    by_layer = (torch.stack([plain.on_grid(v, image) for v in each]) for each in (tokens, lengths))
    return plain.on_grid(attended, image), *by_layer


def smoothed(raw, *taps):
    taps = torch.tensor(taps) / sum(taps)
    padded = F.pad(raw[None, None], (1,) * 4, "replicate")
    return F.conv2d(padded, taps.outer(taps)[None, None])[0, 0]


def test_bicam_plus_is_the_default_and_matches_its_formula():
    module, inputs = zoo.build()
    result = bicam.explain(module, inputs, classes="all")
    assert (result.method, result.fast_path) == ("bicam+", True)
    for target in range(zoo.CLASSES):
        attended, *_ = plain_plus_terms(module, inputs[1], target, "cut")
        assert_same(result.values[1, target], smoothed(attended, 1, 6, 1))


def test_direct_adds_the_pooled_patches_own_terms():
    module, inputs = zoo.build("timm-vit-mean")
    attended, *_ = plain_plus_terms(module, inputs[1], 4, "cut")
    assert_same(bicam.explain(module, inputs, target=4).values[1, 0], smoothed(attended, 1, 6, 1))
    attended, tokens, _ = plain_plus_terms(module, inputs[1], 4, "direct")
    result = bicam.explain(module, inputs, target=4, direct=True)
    assert_same(result.values[1, 0], smoothed(attended + 2 * tokens[1:].mean(0), 1, 6, 1))


@pytest.mark.parametrize(("task", "direct"), [("single-label", True), ("regression", False)])
def test_swins_classes_get_the_direct_terms_and_its_values_do_not(task, direct):
    module, inputs = zoo.build("timm-swin")
    model = bicam.load(module, task=task)
    usual, same, other = (
        bicam.explain(model, inputs, target=1, direct=each).values
        for each in (None, direct, not direct)
    )
    assert_same(usual, same)
    assert not torch.allclose(usual, other)


@pytest.mark.parametrize("family", ["timm-vit", "timm-vit-mean"])
def test_thorough_bicam_plus_matches_its_formula(family):
    module, inputs = zoo.build(family)
    module.pos_embed.data[0, 9] += 100 * torch.randn(module.embed_dim)  # A scratch token.
    attended, tokens, lengths = plain_plus_terms(module, inputs[1], 4, "thorough")
    relative = torch.stack([each / each.median() for each in lengths]).amax(0)
    assert (relative > 2.5).nonzero().tolist() == [[1, 2]]
    trust = (2.5 / relative).clamp(max=1) ** 2
    attended, tokens = attended * trust, tokens.mean(0) * trust
    tokens = tokens.sign() * tokens.abs().clamp(max=tokens.abs().quantile(0.95))
    expected = (attended + 2 * tokens * attended.abs().sum() / tokens.abs().sum()) / 3
    result = bicam.explain(module, inputs, target=4, thorough=True)
    assert_same(result.values[1, 0], smoothed(expected, 1, 8, 1))


@pytest.mark.parametrize(
    ("function", "size", "channels"),
    [(F.layer_norm, (6,), 6), (F.rms_norm, (6,), 6), (F.group_norm, 2, 4)],
)
def test_a_share_of_a_spreads_gradient_mixes_the_held_and_the_true_one(function, size, channels):
    from bicam.tracing.rules.holding import Rules, rule_table

    x, seed = torch.randn(2, 3, 4, 6, generator=torch.Generator().manual_seed(0))
    x, weight = x.clone().requires_grad_(), torch.linspace(1, 2, channels)

    def gradient(share):
        rule = rule_table(Rules(norms=True, through_spread=share), False)[function]
        return torch.autograd.grad(rule(function, x, size, weight), x, seed)[0]

    (true,) = torch.autograd.grad(function(x, size, weight), x, seed)
    assert (true - gradient(0.0)).abs().max() > 0.1
    assert_same(gradient(0.3), gradient(0.0).lerp(true, 0.3))


@pytest.mark.parametrize("method", ["bicam", "bicam+"])
@pytest.mark.parametrize(
    "family", ["timm-vit", "timm-deit-distilled", "timm-vit-mean", "timm-swin"]
)
def test_more_classes_than_patches_give_the_maps_of_single_classes(method, family, caplog):
    module, inputs = zoo.build(family)
    module.reset_classifier(100)
    with caplog.at_level("INFO", "bicam"):
        everything = bicam.explain(zoo.lively(module), inputs, classes="all", method=method)
    assert everything.values[0, 0].numel() < 100
    assert "each class takes a backward pass" not in caplog.text
    for target in (0, 39, int(everything.logits[0].argmax())):
        one = bicam.explain(module, inputs, target=target, method=method)
        assert_same(everything.values[:, target], one.values[:, 0])


class HalfHidden(torch.autograd.Function):
    """A user's own operation, whose backward pass is right but has the wrong derivative."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient + gradient.detach()


class Hidden(HalfHidden):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize("own", [HalfHidden, Hidden])
def test_all_classes_are_right_where_a_backward_pass_cannot_be_differentiated(own):
    def forward(net, x):
        return net.head(own.apply(net.backbone.forward_features(x).mean(1)))

    module, inputs = zoo.Wrapper(forward, classes=40), zoo.build()[1]
    everything = bicam.explain(module, inputs, classes="all")
    assert_same(everything.values[:, 9], bicam.explain(module, inputs, target=9).values[:, 0])


@pytest.mark.parametrize(
    ("method", "settings"), [("bicam", {}), ("bicam+", {"rivals": 0}), ("libragrad", {})]
)
def test_a_contrast_is_the_difference_of_two_logit_maps(method, settings):
    module, inputs = zoo.build()
    each = bicam.explain(module, inputs, classes=[1, 5], method=method, **settings).values
    contrast = bicam.explain(module, inputs, target=1, versus=5, method=method)
    assert_same(contrast.values[:, 0], each[:, 0] - each[:, 1])


def test_a_saturated_softmax_still_gives_a_map():
    module, inputs = zoo.build()
    module.head.bias.data[2] += 500
    values = bicam.explain(module, inputs, classes="all").values
    assert values.isfinite().all()
    assert values[:, 2].abs().max() > 1e-3


def test_the_papers_settings():
    module, inputs = zoo.build()
    result = bicam.explain(module, inputs, target=1, method="bicam", layers=3, temperature=0.7)
    assert_same(result.values[0, 0], plain.bicam(module, inputs[0], 1, layers=3, temperature=0.7))
    assert parse_method("bicam:layers=3,temperature=0.7") == ("bicam", result.settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lime"}, "method must be one of"),
        ({"method": "bicam", "layers": 4}, "the model has 3"),
        ({"method": "bicam", "layers": 0}, "layers must be"),
        ({"method": "bicam", "temperature": float("nan")}, "temperature must be"),
        ({"method": "rollout", "layers": 2}, "no setting 'layers'"),
        ({"method": "rollout", "versus": 1}, "one map for all classes"),
        ({"thorough": "yes"}, "true or false"),
        ({"method": "tscam"}, "bicam train tscam"),
        ({"method": "vit-shapley"}, "bicam train shapley"),
    ],
)
def test_a_wrong_setting_is_an_error(options, message):
    with pytest.raises(bicam.BicamError, match=message):
        bicam.explain(*zoo.build(), **options)
