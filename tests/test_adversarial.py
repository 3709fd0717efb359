import json

import numpy as np
import pytest
import torch
import zoo
from conftest import noise_photo, save_photo
from zoo import assert_same

import bicam
from bicam.adversarial import attacks


@pytest.mark.parametrize("kind", ["pgd", "mi-fgsm", "cw", "adaptive"])
def test_an_attack_survives_the_file_and_the_crop(kind, model, tmp_path):
    model = bicam.load(model, preprocess=bicam.Preprocess(55, (32, 48), "bicubic"))
    photos = [noise_photo(seed, (100 + seed, 77)) for seed in range(3)]
    for photo, result in zip(photos, bicam.attack(model, photos, kind, budget=24), strict=True):
        result.save(tmp_path / "a.png")
        assert result.fooled
        assert bicam.explain(model, [photo, tmp_path / "a.png"]).labels == [
            [result.before],
            [result.after],
        ]
        change = np.abs(np.asarray(result.image, int) - np.asarray(result.clean))
        assert 0 < change.max() <= (255 if kind == "cw" else 24)


def test_on_a_linear_model_the_attacks_reach_the_known_optimum():
    generator = torch.Generator().manual_seed(0)
    weight, clean = torch.randn(3, 8, 8, generator=generator), torch.full((1, 3, 8, 8), 128 / 255)
    truth = torch.tensor([[True, False]])

    def classify(x):
        z = ((x - clean) * weight).sum((1, 2, 3)) + 6
        return torch.stack([z, torch.zeros(1)], 1)

    best = clean - 8 / 255 * weight.sign()
    assert_same(attacks.pgd(classify, clean, truth, torch.ones_like(clean), 8).detach(), best)
    assert_same(attacks.mi_fgsm(classify, clean, truth, 8).detach(), best)
    found = attacks.carlini_wagner(classify, clean, truth)
    assert classify(found)[0, 0] < 0
    assert (found - clean).norm() < 1.25 * 6 / weight.norm()


def test_an_attack_gets_through_no_grad_in_the_forward():
    def forward(self, x):
        with torch.no_grad():
            features = self.backbone(x)
        return self.head(features)

    model = bicam.load(zoo.Wrapper(forward), preprocess=zoo.PREPROCESS)
    with torch.inference_mode():
        assert bicam.attack(model, noise_photo(), budget=32)[0].fooled


@pytest.fixture(scope="module")
def detector():
    return bicam.Detector.fit(zoo.small_model(), map(noise_photo, range(300)), false_alarm_rate=0.1)


def test_the_false_alarm_rate_holds_on_new_images(detector):
    assert detector.flag(map(noise_photo, range(300, 700))).float().mean() == pytest.approx(
        0.1, abs=0.05
    )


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


@pytest.mark.parametrize(("count", "message"), [(39, "too few"), (50, "all alike")])
def test_poor_calibration_images_are_an_error(count, message, model, photo):
    with pytest.raises(bicam.BicamError, match=message):
        bicam.Detector.fit(model, [photo] * count)


@pytest.mark.parametrize(
    "family", ["timm-swin", "timm-siglip", "hf-dinov2-sdpa", "torchvision-vit"]
)
def test_other_families_are_scored(family):
    module, inputs = zoo.build(family, images=40)
    scores = bicam.Detector.fit(module, inputs).score(inputs)
    assert (scores.mean(), scores.std() > 0.1) == (pytest.approx(0, abs=1e-4), True)


def test_the_commands(command, model, tmp_path):
    for seed in range(40):
        label = bicam.explain(model, noise_photo(seed)).classes.item()
        save_photo(tmp_path / "clean" / f"c{label}" / f"{seed}.png", seed)
    (tmp_path / "map.csv").write_text("name,class\n" + "".join(f"c{i},{i}\n" for i in range(7)))
    assert command("detect", "fit", "clean", "-o", "d.safetensors")[0] == 0
    _, out, _ = command(
        "attack", next((tmp_path / "clean").rglob("0.png")), "--budget", 32, "-o", "out", "--json"
    )
    (made,) = json.loads(out)
    assert (tmp_path / made["figure"]).exists()
    _, out, _ = command("detect", "score", made["output"], "-d", "d.safetensors", "--json")
    assert (
        json.loads(out)[0]["score"]
        == bicam.Detector.load("d.safetensors", model).score(made["output"]).item()
    )

    words = (
        "detect",
        "benchmark",
        "clean",
        "-d",
        "d.safetensors",
        "-o",
        "run",
        "--class-map",
        "map.csv",
        "--attack",
        "pgd:32",
        "--limit",
        6,
    )
    tables = json.loads(command(*words, "--json", "--plot", "roc.png")[1])
    assert tables["attacks"] == [{"attack": "pgd:32", "tried": 6, "succeeded": 6}]
    assert [
        row["auroc_of_magnitude"] for row in tables["change in PNR, which needs the clean copy"]
    ] == [1, 1]
    cached = sorted((tmp_path / "run").iterdir())
    assert "feature squeezing" in command(*words)[1]
    assert sorted((tmp_path / "run").iterdir()) == cached
