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
    from bicam.tracing import BALANCED, Flow, Plan, Steps, gradients, structure_of

    module, inputs = zoo.build(family, images=1)
    model = bicam.load(module)
    with model.frozen() as modules:
        structure = structure_of(model, modules, Inputs(inputs))
        watcher = Steps(structure, Plan(flow=Flow.VALUES, rules=BALANCED))
        logit = watcher.run(lambda: model(inputs))[0, 2]
    steps, first = [s for s in watcher.steps if s.bias is not None], watcher.layers[0].input
    of_first, *rest = gradients(logit, [first, *(step.output for step in steps)])
    total = (first * of_first).sum() + sum(
        (g @ s.bias).sum() for s, g in zip(steps, rest, strict=True)
    )
    assert_same(total.detach(), logit.detach(), 1e-3)


def plain_plus_terms(module, image, target, attend):
    run = plain.HandViT(module, image, attend, balanced=True)
    others = torch.cat([run.logits[:target], run.logits[target + 1 :]])
    score, attended, tokens = run.logits[target] - 0.7 * others.logsumexp(0), 0, 0
    for n in run.layers[1:]:
        alpha = (n.S[:, 0] / 2).softmax(-1)
        centred = n.V - 0.5 * (alpha[..., None] * n.V).sum(1, keepdim=True)
        attended += (alpha * (centred * plain.grad(score, n.O)[:, :1]).sum(-1)).sum(0)
        tokens += (n.x * plain.grad(score, n.x)).sum(1)
    return torch.stack([plain.on_grid(attended, image), plain.on_grid(tokens, image)])


def test_bicam_plus_is_the_default_and_matches_its_formula():
    module, inputs = zoo.build()
    result = bicam.explain(module, inputs, classes="all")
    assert (result.method, result.fast_path) == ("bicam+", True)
    taps = torch.tensor([1.0, 6, 1]) / 8
    for target in range(zoo.CLASSES):
        raw = F.pad(
            plain_plus_terms(module, inputs[1], target, "cut")[None, :1], (1,) * 4, "replicate"
        )
        assert_same(result.values[1, target], F.conv2d(raw, taps.outer(taps)[None, None])[0, 0])


def test_thorough_bicam_plus_matches_its_formula():
    module, inputs = zoo.build()
    views, rows, cols = [], torch.arange(32), torch.arange(48)
    for down, across in ((0, 0), (-3, -3), (3, 0), (0, 3)):
        shifted = inputs[0][:, (rows - down).clamp(0, 31)][:, :, (cols - across).clamp(0, 47)]
        terms = plain_plus_terms(module, shifted, 4, "values")
        back = torch.tensor([[[1, 0, 2 * across / 48], [0, 1, 2 * down / 32]]])
        where = F.affine_grid(back, [1, 2, 4, 6], align_corners=False)
        views.append(
            F.grid_sample(terms[None], where, padding_mode="border", align_corners=False)[0]
        )
    attended, tokens = sum(views) / 4
    tokens = tokens.sign() * tokens.abs().clamp(max=tokens.abs().quantile(0.9))
    expected = (attended + tokens * attended.abs().sum() / tokens.abs().sum()) / 2
    assert_same(bicam.explain(module, inputs, target=4, thorough=True).values[0, 0], expected)


@pytest.mark.parametrize("method", ["bicam", "bicam+"])
@pytest.mark.parametrize("family", ["timm-vit", "timm-deit-distilled", "timm-vit-mean"])
def test_more_classes_than_patches_give_the_maps_of_single_classes(method, family):
    module, inputs = zoo.build(family)
    module.reset_classifier(40)
    everything = bicam.explain(zoo.lively(module), inputs, classes="all", method=method)
    for target in (0, 39, int(everything.logits[0].argmax())):
        one = bicam.explain(module, inputs, target=target, method=method)
        assert_same(everything.values[:, target], one.values[:, 0])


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
