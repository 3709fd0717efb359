import io
import json

import numpy as np
import pytest
import torch
import zoo
from conftest import noise_photo, save_photo
from PIL import Image
from zoo import assert_same

import bicam
from bicam.adversarial import attacks, benchmark
from bicam.runs import read_rows, shard_paths


@pytest.mark.parametrize("kind", ["pgd", "mi-fgsm", "fgsm", "cw", "adaptive"])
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
        if kind == "cw":  # It has no budget, and looks for the smallest change.
            assert 0 < change.mean() < 8
        else:
            assert 0 < change.max() <= 24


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
    assert_same(attacks.fgsm(classify, clean, truth, 8).detach(), best)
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
    photos = sorted((tmp_path / "clean").rglob("*.png"))
    stored = read_rows(shard_paths("run"), ["version", "path", "png"])
    attacked = {row["path"]: Image.open(io.BytesIO(row["png"])) for row in stored if row["png"]}
    before, after = (
        bicam.explain(model, images, method="bicam").pnr
        for images in ([*attacked], [*attacked.values()])
    )
    paper = tables["change in PNR, which needs the clean copy"][0]
    assert paper["mean"] == pytest.approx((after - before).mean().item(), rel=1e-3)
    assert paper["auroc"] == pytest.approx((after > before).float().mean().item())
    scores = bicam.Detector.load("d.safetensors", model).score([*photos, *attacked.values()])
    own = tables["scores of one image"][0]
    assert (own["score"], own["clean"], own["attacked"]) == ("detector", 40, 6)
    assert own["auroc"] == pytest.approx((scores[40:, None] > scores[:40]).float().mean().item())
    flagged = tables["flagged at the detector's threshold"]
    assert [row["images"] for row in flagged] == ["clean", "noise", "jpeg", "blur", "pgd:32"]
    cached = sorted((tmp_path / "run").iterdir())
    assert "feature squeezing" in command(*words)[1]
    assert sorted((tmp_path / "run").iterdir()) == cached


def test_another_detector_reuses_the_attacks_and_none_of_the_scores(model, folders, tmp_path):
    def benchmarked(seed, folder):
        detector = bicam.Detector.fit(model, [folders] * 2, false_alarm_rate=0.2, seed=seed)
        return benchmark(model, folders, tmp_path / folder, detector=detector, attacks=["pgd:32"])

    first, second, fresh = benchmarked(0, "run"), benchmarked(1, "run"), benchmarked(1, "fresh")
    assert second.tables == fresh.tables != first.tables
    assert second.reused == len(read_rows(shard_paths(tmp_path / "run")))


@pytest.mark.parametrize("value_range", [None, (0, 4095)])
def test_model_input_is_no_photo_to_attack(value_range, model):
    model = bicam.load(model, preprocess=bicam.Preprocess((32, 48), value_range=value_range))
    with pytest.raises(bicam.BicamError, match="takes photos, not a float tensor"):
        bicam.attack(model, torch.rand(2, 3, 32, 48))
