"""Every model family, against the plain formulas."""

import plain
import pytest
import torch
import zoo
from zoo import FAMILIES, assert_same

import bicam
from bicam.methods import METHODS

WITH_CLASS_TOKEN = [name for name, family in FAMILIES.items() if family[2] in ("token", "both")]
UNTRAINED = [name for name, method in METHODS.items() if not method.network]


@pytest.mark.parametrize("family", FAMILIES)
def test_bicam_matches_its_formula_and_the_logits_are_the_models(family):
    module, inputs = zoo.build(family)
    pooling = FAMILIES[family][2]
    result = bicam.explain(module, inputs, target=[1, 4], method="bicam")
    assert_same(result.logits, zoo.logits(module, inputs).detach(), 1e-5)
    assert result.fast_path == (pooling in ("token", "pool"))
    for image, target in enumerate([1, 4]):
        expected = plain.bicam(
            module, inputs[image], target, pooling, pads_first="timm" not in family
        )
        assert_same(result.values[image, 0], expected)


@pytest.mark.parametrize("family", WITH_CLASS_TOKEN)
@pytest.mark.parametrize("method", ["attention", "rollout", "agcam"])
def test_attention_baselines_match_their_formulas(family, method):
    module, inputs = zoo.build(family)
    result = bicam.explain(module, inputs, target=2, method=method)
    assert_same(result.values[1, 0], getattr(plain, method)(module, inputs[1], 2))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_method_gives_a_batch_the_maps_of_single_calls_or_says_why_not(family):
    module, inputs = zoo.build(family)
    module, inputs = module.double(), inputs.double()
    expected = zoo.logits(module, inputs).detach()
    pooling = FAMILIES[family][2]
    for method, settings in [(name, {}) for name in UNTRAINED] + [("bicam+", {"thorough": True})]:
        everywhere = method in ("bicam", "bicam+", "cdam", "gradcam", "libragrad", "reslrp")
        if not (
            everywhere
            or family in WITH_CLASS_TOKEN
            or (method == "legrad" and pooling in ("mean", "pool"))
        ):
            with pytest.raises(bicam.BicamError, match=r"not defined .* it needs"):
                bicam.explain(module, inputs, method=method)
            continue
        settings = {"steps": 2} if method == "beyond-intuition" else settings
        both = bicam.explain(module, inputs, classes=[5, 2], method=method, **settings)
        one = bicam.explain(module, inputs[1], target=2, method=method, **settings)
        assert_same(both.logits, expected, 1e-5)
        floor = 1e-6 * (method == "gradcam")  # Its relu may leave nothing of a random model's map.
        tolerance = 2e-2 if method == "lrp" else 1e-4
        assert_same(both.values[1, 1] + floor, one.values[0, 0] + floor, tolerance)


@pytest.mark.parametrize("method", UNTRAINED)
def test_the_kernel_makes_no_difference(method):
    fused, explicit = (zoo.build(f"hf-vit-{kernel}") for kernel in ("sdpa", "eager"))
    maps = [
        bicam.explain(m.double(), x.double(), method=method).values for m, x in (fused, explicit)
    ]
    assert_same(*maps, 2e-2 if method == "lrp" else 1e-4)


def test_a_shifted_windows_mask_stays_out_of_the_temperature():
    module, inputs = zoo.build("timm-swin")
    result = bicam.explain(module, inputs[0], target=0, method="bicam", temperature=200)
    expected = plain.bicam(module, inputs[0], 0, "windows", temperature=200, pads_first=False)
    assert_same(result.values[0, 0], expected)


def test_a_transformers_model_takes_other_sizes():
    module, _ = zoo.build("hf-vit-sdpa")
    inputs = torch.randn(1, 3, 24, 56)
    result = bicam.explain(module, inputs)
    assert result.values.shape == (1, 1, 3, 7)
    assert_same(result.logits, module(inputs, interpolate_pos_encoding=True).logits.detach())


def test_the_grid_spans_what_the_model_pads_or_drops():
    padded = bicam.explain(*zoo.build("timm-swin-padded"), method="bicam", layers=2)
    assert padded.geometry[0].extent == pytest.approx((80 / 72, 112 / 104))
    dropped = bicam.explain(zoo.build("hf-dinov2-sdpa")[0], torch.randn(3, 36, 48))
    assert dropped.heatmap()[32:].count_nonzero() == 0
    assert dropped.heatmap()[:32].all()
