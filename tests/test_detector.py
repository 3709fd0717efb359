import math
import stat

import marked
import numpy as np
import pytest
import torch
import zoo
from conftest import noise_photo
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from zoo import assert_same

import bicam
from bicam.adversarial.calibration import fewest_images, threshold_of
from bicam.adversarial.harmless import HARMLESS, changed, changed_inputs
from bicam.adversarial.instability import instability
from bicam.adversarial.views import View, draw_views
from bicam.images import Inputs


@pytest.fixture(scope="module")
def detector():
    photos = map(noise_photo, range(100))
    return bicam.Detector.fit(zoo.small_model(), photos, false_alarm_rate=0.1, seed=0)


def clouds(seeds):
    return [marked.photo(seed % 3, seed)[0] for seed in seeds]


@pytest.fixture(scope="module")
def on_trained():
    return bicam.Detector.fit(marked.model(), clouds(range(150)), false_alarm_rate=0.1, seed=0)


@pytest.mark.parametrize("kind", ["pgd", "cw"])
def test_attacked_images_are_flagged(kind, on_trained):
    tried = bicam.attack(marked.model(), clouds(range(300, 330)), kind, budget=12)
    fooled = [result for result in tried if result.fooled]
    assert len(fooled) >= 10
    assert on_trained.flag([result.image for result in fooled]).float().mean() >= 0.8
    assert on_trained.flag([result.clean for result in fooled]).float().mean() <= 0.2


@pytest.mark.parametrize("kind", HARMLESS)
def test_the_false_alarm_rate_holds_on_new_images(kind, on_trained):
    steps = marked.PREPROCESS
    photos = enumerate(clouds(range(400, 600)))
    pixels = torch.stack([changed(kind, steps.pixels(photo)[0], seed) for seed, photo in photos])
    assert on_trained.flag(steps.normalise(pixels), batch_size=100).float().mean() <= 0.12


@pytest.mark.parametrize(("count", "rate"), [(40, 0.05), (200, 0.05), (500, 0.2)])
def test_the_threshold_allows_for_sampling_error_and_for_the_worst_kind(count, rate):
    draws = torch.rand(2000, count, 2, generator=torch.Generator().manual_seed(0))
    true_rates = torch.tensor(
        [1 - threshold_of(each * torch.tensor([0.1, 1]), rate) for each in draws]
    )
    assert 0.09 < (true_rates > rate).float().mean() < 0.17


@given(st.floats(1e-3, 0.99))
def test_the_fewest_images_are_enough_for_a_threshold(rate):
    assert 0 <= threshold_of(torch.linspace(0, 1, fewest_images(rate))[:, None], rate) <= 1


@pytest.mark.parametrize("kind", HARMLESS)
def test_the_changes_in_fitting_are_those_of_the_photos_bytes_however_dim_it_is(kind):
    steps = bicam.Preprocess((32, 48))
    pixels = steps.pixels(noise_photo())[0] // 10 + 100
    found = changed_inputs(kind, Inputs(steps.normalise(pixels)[None]), steps, [3])
    assert_same(found.pixels[0], steps.normalise(changed(kind, pixels, 3)))


@pytest.mark.parametrize("mask", [-1e4, -math.inf, torch.finfo().min])
def test_a_masked_class_does_not_swamp_the_distance(mask):
    model, inputs = zoo.small_model(), Inputs(zoo.build(images=8)[1])
    model.module.head.bias.data[0] = mask
    masked = instability(model, inputs, draw_views(0))
    with model.module.register_forward_hook(lambda *call: call[2][:, 1:]):
        without = instability(bicam.load(model.module), inputs, draw_views(0))
    assert_same(masked[:, 1], without[:, 1])
    assert (masked[:, 0] - without[:, 0]).abs().max() < 1


def plain_view(image, view):
    """By SciPy, in pixels: zoom and turn about the centre, and move."""
    size, angle = np.array(image.shape[1:]), math.radians(view.degrees)
    turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    matrix, centre = turn / view.zoom, (size - 1) / 2
    offset = centre - matrix @ centre - size * (view.down, view.right)
    order = ("nearest", "bilinear").index(view.sampling)
    planes = [
        ndimage.affine_transform(p, matrix, offset, order=order, mode="reflect") for p in image
    ]
    return torch.from_numpy(np.stack(planes))


def test_the_score_matches_a_plain_version(detector):
    model = zoo.small_model()

    def features(photo):
        image = model.preprocess.input(photo)
        copies = [image, *(plain_view(image.numpy(), view) for view in draw_views(0))]
        logits = model.module(torch.stack(copies)).detach()
        own, viewed = (z - z.mean() for z in (logits[0], logits[1:].mean(0)))
        distance = (own - viewed).square().sum() / (own.square().sum() + viewed.square().sum())
        top = own.argmax()
        lead = max(z for i, z in enumerate(viewed) if i != top) - viewed[top]
        return torch.stack([distance.log(), lead])

    clean = torch.stack([features(noise_photo(seed)) for seed in range(100)])
    distance, lead = ((clean - clean.mean(0)) / clean.std(0)).T
    scores = torch.maximum(distance - 0.75, lead)
    assert_same(detector.score(map(noise_photo, range(100))), scores - scores.mean(), 1e-2)


def test_a_seed_always_gives_the_same_views():
    """Saved detectors depend on these numbers."""
    expected = [
        View(1.054891, 4.780815, 0.002984, -0.000915, "bilinear"),
        View(1.051225, -4.728171, 0.012505, -0.007997, "nearest"),
        View(1.000000, 0.000000, 0.034229, -0.026802, "nearest"),
    ]
    assert draw_views(2**100) == [pytest.approx(view, abs=1e-6) for view in expected]


def test_each_detector_has_its_own_secret_and_keeps_it(model, photo, tmp_path):
    photos = [noise_photo(seed) for seed in range(20)]
    first, second = (bicam.Detector.fit(model, photos, false_alarm_rate=0.1) for _ in range(2))
    assert first.score(photo) != second.score(photo)
    assert first.seed > 2**64
    assert str(first.seed) not in repr(first)
    (path := tmp_path / "d.safetensors").touch(0o666)
    first.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert bicam.Detector.load(path, model).score(photo) == first.score(photo)


def test_a_score_takes_four_passes(detector):
    seen = []
    with detector.model.module.register_forward_pre_hook(lambda _, args: seen.append(len(args[0]))):
        detector.score(map(noise_photo, range(3)))
    assert sum(seen) == 4 * 3


def test_an_image_scores_the_same_alone(detector):
    assert_same(
        detector.score(map(noise_photo, range(3)))[2:], detector.score(noise_photo(2)), 1e-3
    )


def test_a_saved_detector_refuses_another_model(detector, model, photo, tmp_path):
    detector.save(path := tmp_path / "d.safetensors")
    loaded = bicam.Detector.load(path, model)
    assert (loaded.score(photo), loaded.threshold) == (detector.score(photo), detector.threshold)
    with pytest.raises(bicam.BicamError, match="another model"):
        bicam.Detector.load(path, zoo.small_model(seed=1))
    with pytest.raises(bicam.BicamError, match="other preprocessing"):
        bicam.Detector.load(path, bicam.load(model, preprocess=bicam.Preprocess((32, 48))))


def test_an_output_of_nan_is_not_let_through(detector, photo):
    spoiling = detector.model.module.register_forward_hook(lambda *call: call[2] * math.nan)
    with spoiling, pytest.raises(bicam.BicamError, match="NaN"):
        detector.flag(photo)


@pytest.mark.parametrize(("count", "message"), [(39, "too few"), (50, "all alike")])
def test_poor_calibration_images_are_an_error(count, message, model, photo):
    with pytest.raises(bicam.BicamError, match=message):
        bicam.Detector.fit(model, [photo] * count)


def test_unreadable_images_are_named_when_too_few_are_left(model, photo, tmp_path):
    (broken := tmp_path / "broken.png").touch()
    with pytest.raises(bicam.BicamError, match=r"not 1; 39 failed, first .*broken\.png"):
        bicam.Detector.fit(model, [photo] + [broken] * 39, failures=[])


@pytest.mark.parametrize(
    "family", ["timm-swin", "timm-siglip", "hf-dinov2-sdpa", "torchvision-vit"]
)
def test_other_families_are_scored(family):
    module, inputs = zoo.build(family, images=40)
    scores = bicam.Detector.fit(module, inputs, seed=0).score(inputs)
    assert (scores.mean(), scores.std() > 0.1) == (pytest.approx(0, abs=1e-4), True)
