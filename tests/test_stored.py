"""Data that commit 8966e36 stored, in version 1 of each format, opens whole."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from zoo import assert_same

import bicam
from bicam.adversarial import benchmark
from bicam.runs import read_rows, shard_paths

V1 = Path(__file__).parent / "stored" / "v1"
PHOTOS = sorted(V1.glob("photos/*/*.png"))
EXPECTED = json.loads((V1 / "expected.json").read_text())


def test_trained_models():
    result = bicam.explain(V1 / "model", PHOTOS)
    assert result.names == ("cat", "dog")
    assert_same(result.logits, EXPECTED["logits"], 1e-3)
    assert_same(bicam.explain(V1 / "tscam", PHOTOS[0], method="tscam").values, EXPECTED["tscam"])


def test_an_explanation():
    result = bicam.Explanation.load(V1 / "explanation.safetensors")
    assert_same(result.logits, EXPECTED["logits"][:2], 1e-3)
    assert (result.labels, result.versus.tolist()) == ([["dog", "cat"], ["cat", "dog"]], [1, 1])
    assert result.heatmap(0, 1).shape == (12, 18)
    assert result._repr_png_().startswith(b"\x89PNG")


def test_an_explanation_of_one_logit():
    result = bicam.Explanation.load(V1 / "one-logit.safetensors")
    assert result.names == ("not sick", "sick")
    assert result.probabilities.sum().item() == pytest.approx(1)


def test_a_detector_keeps_its_scores_also_when_saved_again(tmp_path):
    bicam.Detector.load(V1 / "detector.safetensors", V1 / "model").save(tmp_path / "again")
    for path in (V1 / "detector.safetensors", tmp_path / "again"):
        detector = bicam.Detector.load(path, V1 / "model")
        assert detector.threshold == EXPECTED["threshold"]
        assert_same(detector.score(PHOTOS), EXPECTED["detector"], 1e-2)


def test_a_detector_keeps_its_scores_on_a_model_that_ends_in_a_log_softmax():
    detector = bicam.Detector.load(V1 / "detector.safetensors", V1 / "model")
    net = detector.model.module
    head = torch.nn.Linear(net.head.in_features, 5, bias=False)
    head.weight.data = torch.arange(head.weight.numel()).sin().view(5, -1)
    net.head = torch.nn.Sequential(head, torch.nn.LogSoftmax(1))
    model = bicam.load(net, preprocess=detector.model.preprocess, labels=[*"abcde"])
    released = [-1.2703, -0.8591, -0.4284, 0.2201, -1.2457, -1.5050]
    assert_same(replace(detector, model=model).score(PHOTOS), released, 1e-2)


def test_a_scan():
    run = bicam.ScanRun(V1 / "scan")
    assert EXPECTED["scan"].items() <= run.summary().items()
    explained = [run.explanation(row) for row in run.rows()]
    assert_same([result.logits[0].tolist() for result in explained], EXPECTED["logits"], 1e-3)


def test_a_scan_still_knows_its_model():
    with pytest.raises(bicam.BicamError, match="another model"):
        bicam.ScanRun(V1 / "scan").report(V1 / "tscam")
    assert len(list(bicam.ScanRun(V1 / "scan").rows("path", "content"))) == 6  # As `report` asks.


def test_a_scan_is_redone(tmp_path):
    folder = shutil.copytree(V1 / "scan", tmp_path / "run")
    for reused in (0, 6):
        run = bicam.scan(V1 / "model", V1 / "photos", folder)
        assert (run.reused, len(read_rows(shard_paths(folder)))) == (reused, 6)
        assert EXPECTED["scan"].items() <= run.summary().items()


def test_an_evaluation_is_redone(tmp_path):
    folder = shutil.copytree(V1 / "evaluation", tmp_path / "run")
    old = read_rows(shard_paths(folder), ["scores"])
    result = bicam.evaluate(
        V1 / "model", V1 / "photos", metrics="faithfulness", steps=2, output=folder
    )
    assert result.mean("bicam+", "faithfulness") == pytest.approx(EXPECTED["faithfulness"], 1e-3)
    new = read_rows(shard_paths(folder), ["scores"])
    assert_same(*([dict(row["scores"])["lif"] for row in rows] for rows in (new, old)))


def test_a_benchmark_is_redone(tmp_path):
    folder = shutil.copytree(V1 / "benchmark", tmp_path / "run")
    assert len(read_rows(shard_paths(folder))) == 20
    detector = bicam.Detector.load(V1 / "detector.safetensors", V1 / "model")
    result = benchmark(
        V1 / "model", V1 / "photos", folder, detector=detector, attacks=["pgd:32"], limit=2
    )
    assert result.tables["attacks"] == EXPECTED["attacks"]
    assert (result.reused, len(read_rows(shard_paths(folder)))) == (0, 6 * 2 + 2)
    assert len(read_rows(shard_paths(folder / "detector"))) == 6 * 4 + 2
