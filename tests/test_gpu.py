"""Each feature on a GPU, against the CPU."""

import copy
from functools import partial

import chatty
import marked
import pytest
import torch
import zoo
from conftest import noise_photo
from test_prompts import PROMPTS, own_cache, saved  # noqa: F401
from zoo import assert_same

import bicam
from bicam.adversarial import benchmark
from bicam.adversarial.attacking import KINDS
from bicam.methods import METHODS

GPU = torch.accelerator.current_accelerator(check_available=True)
pytestmark = pytest.mark.skipif(GPU is None, reason="needs a GPU")
PHOTOS = [noise_photo(seed) for seed in range(3)]
UNTRAINED = [name for name, method in METHODS.items() if not method.network]
assert_close = partial(assert_same, tolerance=1e-2)


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def on_both(work, model=None):
    """`work` on a copy of the model on the GPU, and on one on the CPU."""
    model = model or zoo.small_model()
    return [work(bicam.load(copy.deepcopy(model), device=device)) for device in (GPU, "cpu")]


@pytest.mark.parametrize("method", ["bicam", "bicam+", "thorough", "fine"])
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_each_family(family, method):
    module, inputs = zoo.build(family)
    options = {"method": method} if "bicam" in method else {method: True}
    ours, cpus = on_both(lambda model: bicam.explain(model, inputs, top=3, **options), module)
    assert ours.fast_path == cpus.fast_path
    assert_close(ours.values, cpus.values)


@pytest.mark.parametrize("method", UNTRAINED)
def test_each_method(method):
    ours, cpus = on_both(lambda model: bicam.explain(model, PHOTOS, top=2, method=method))
    assert_close(ours.values, cpus.values)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("method", UNTRAINED)
def test_each_method_in_half_precision(method, dtype):
    model = bicam.load(zoo.small_model(), dtype=dtype, device=GPU)
    ours = bicam.explain(model, PHOTOS, target=1, method=method)
    exact = bicam.explain(zoo.small_model(), PHOTOS, target=1, method=method)
    assert ours.fast_path == exact.fast_path
    if method != "lrp":  # It divides by sums that are nearly zero.
        assert_same(ours.values, exact.values, 0.25)


@pytest.mark.parametrize("pool", ["token", "avg"])
def test_more_classes_than_patches(pool):
    module = zoo.lively(zoo.timm_vit(num_classes=60, global_pool=pool))
    ours, cpus = on_both(lambda model: bicam.explain(model, zoo.build()[1], classes="all"), module)
    assert_close(ours.values, cpus.values)


def test_tensors_on_the_gpu_and_autocast():
    module, inputs = zoo.build()
    cpus = bicam.explain(module, inputs, target=1)
    with torch.autocast(GPU.type, torch.bfloat16):
        ours = bicam.explain(module.to(GPU), inputs.to(GPU), target=1)
    assert_same(ours.values, cpus.values, 0.1)
    assert_close(ours.photos[1], cpus.photos[1])


def test_check_and_faithfulness():
    result = bicam.explain(zoo.small_model(), PHOTOS, top=2)
    ours, cpus = on_both(lambda model: bicam.check(model, PHOTOS, result))
    assert_close(ours.without_red, cpus.without_red)
    assert_close(ours.without_random, cpus.without_random)
    ours, cpus = on_both(lambda model: bicam.faithfulness(model, PHOTOS, result, steps=4))
    assert_close(ours.score(), cpus.score())


def test_the_report():
    ours, cpus = on_both(lambda model: bicam.view(model, PHOTOS, truth=[0, 1, 2]))
    assert len(ours.html) == pytest.approx(len(cpus.html), rel=0.01)


def test_compare():
    def work(model):
        pairs = bicam.compare(model, PHOTOS[0], PHOTOS[1])
        return pairs.values, bicam.check(model, PHOTOS[:2], pairs).before

    for ours, cpus in zip(
        *on_both(work, bicam.load(zoo.small_model(), task="embedding")), strict=True
    ):
        assert_close(ours, cpus)


@pytest.mark.parametrize("family", ["CLIP", "Siglip", "Siglip2"])
def test_prompts(family, tmp_path):
    saved(family, tmp_path / "model")
    load = partial(bicam.load, tmp_path / "model", prompts=PROMPTS)
    assert load().device.type == GPU.type
    ours, cpus = (bicam.explain(load(device=d), PHOTOS, classes="all") for d in (GPU, "cpu"))
    assert_close(ours.values, cpus.values)


@pytest.mark.parametrize("method", ["bicam+", "tam"])
@pytest.mark.parametrize("family", chatty.FAMILIES)
def test_ask(family, method):
    def work(model):
        return bicam.ask(model, PHOTOS[0], "What is it?", method=method, max_tokens=6)

    ours, cpus = on_both(work, chatty.model(family))
    assert ours.text == cpus.text
    assert_close(ours.values, cpus.values)


def test_scan(folders, tmp_path):
    ours, cpus = on_both(lambda model: bicam.scan(model, folders, tmp_path / str(id(model))))
    assert_close(*([row["pnr"] for row in run.rows("pnr")] for run in (ours, cpus)))


def test_evaluate(folders):
    ours, cpus = on_both(lambda model: bicam.evaluate(model, folders, steps=3))
    for mine, other in zip(ours.records, cpus.records, strict=True):
        assert mine == pytest.approx(other, abs=0.02, nan_ok=True)


def test_audit(tmp_path):
    marked.save_photos(tmp_path / "photos", 8)
    model = bicam.load(copy.deepcopy(marked.model()), device=GPU)
    first = bicam.audit(model, tmp_path / "photos", tmp_path / "audit").findings[0]
    assert first.label == "marked"


@pytest.mark.parametrize("kind", KINDS)
def test_attack(kind):
    model = bicam.load(zoo.small_model(), device=GPU)
    assert any(each.fooled for each in bicam.attack(model, PHOTOS, kind, budget=32))


def test_the_detector(folders, tmp_path):
    clean = [noise_photo(seed) for seed in range(40)]
    bicam.Detector.fit(zoo.small_model(), clean, seed=0).save(tmp_path / "detector")
    ours, cpus = on_both(lambda m: bicam.Detector.load(tmp_path / "detector", m).score(PHOTOS))
    assert_close(ours, cpus)


def test_the_attack_benchmark(tmp_path):
    marked.save_photos(tmp_path / "photos", 8)
    model = bicam.load(copy.deepcopy(marked.model()), device=GPU)
    detector = bicam.Detector.fit(model, [marked.photo(0, n)[0] for n in range(40)], seed=0)
    found = benchmark(model, tmp_path / "photos", tmp_path / "run", detector=detector, limit=4)
    assert found.total


@pytest.mark.parametrize("kind", ["head", "tscam", "shapley"])
def test_training(kind, tmp_path):
    marked.save_photos(tmp_path / "photos", 10)
    model = bicam.load(copy.deepcopy(marked.model()), device=GPU)
    bicam.train(kind, model, tmp_path / "photos", tmp_path / "model", epochs=2)
    method = {"head": "bicam+", "tscam": "tscam", "shapley": "vit-shapley"}[kind]
    loaded = (bicam.load(tmp_path / "model", device=device) for device in (GPU, "cpu"))
    ours, cpus = (bicam.explain(each, PHOTOS, target=0, method=method) for each in loaded)
    assert_close(ours.values, cpus.values)
