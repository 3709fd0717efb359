"""Scans of models that give values."""

import json

import numpy as np
import pytest
import scored
import torch
from conftest import noise_photo, save_photo
from scored import Then, loaded
from torch.utils import data
from torchvision.datasets import ImageFolder
from zoo import assert_same

import bicam

PHOTOS = [noise_photo(seed) for seed in range(4)]
X = scored.tensors(PHOTOS)
TRUE = [-29.5, 3.25, None, -41.0]


@pytest.fixture
def listed(tmp_path):
    def write(header, cells):
        lines = [f"{n}.png{header[4]}{cell}" for n, cell in enumerate(cells)]
        (tmp_path / "list.csv").write_text("\n".join([header, *lines]))
        return tmp_path / "list.csv"

    for seed in range(4):
        save_photo(tmp_path / f"{seed}.png", seed)
    return write


def column(run, name):
    return [row[name] for row in run.rows(name)]


@pytest.mark.parametrize("task", [None, "regression"])
@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("path,label", ["-29.5", "3.25", "", "-41"]),
        ("path;Age", ["-29,5", "3,25", "NA", "\u221241"]),
    ],
)
def test_a_list_of_values_is_ranked_by_error(task, header, cells, listed, tmp_path):
    model = scored.one_output(labels=["age"], task=task)
    run = bicam.scan(model, listed(header, cells), tmp_path / "run")
    values = model.module(X)[:, 0].tolist()
    errors = [abs(values[n] - TRUE[n]) for n in (1, 3, 0)]
    assert (column(run, "true_value"), column(run, "probability")) == (TRUE, [None] * 4)
    assert_same(column(run, "value"), values)
    assert_same(run.summary()["mean_absolute_error"], np.mean(errors))
    assert_same([row["absolute_error"] for row in run.summary()["largest_errors"]], errors)
    shown = scored.photos_of(run.report(model, limit=2))
    assert [(p["name"], p["trueValue"]) for p in shown] == [("1.png", 3.25), ("3.png", -41)]
    maps = bicam.explain(model, X).values[:, 0]
    assert_same(run.explanation(tmp_path / "1.png").values[0, 0], maps[1])
    assert_same(run.mean_maps()[0][0], (maps / maps.abs().mean((1, 2), True)).mean(0))


@pytest.mark.parametrize(
    ("cells", "cause"),
    [(["1,250", "3"], "thousands"), (["1.250", "3,5"], "commas and points"), (["1", "x"], "'x'")],
)
def test_unclear_numbers_are_refused(cells, cause, listed, tmp_path):
    with pytest.raises(bicam.BicamError, match=cause):
        bicam.scan(
            scored.one_output(task="regression"), listed("path;label", cells), tmp_path / "r"
        )


def test_one_output_with_zeros_and_ones_is_a_classifier(listed, tmp_path):
    model = scored.one_output()
    run = bicam.scan(model, listed("path,label", [0, 1, 0, 0]), tmp_path / "run")
    assert run.summary()["accuracy"] == 0.75
    assert [photo["truth"] for photo in scored.photos_of(run.report(model))] == [1]


def test_one_of_several_outputs_is_scanned(listed, tmp_path):
    model, true = scored.regression(), np.arange(12.0).reshape(4, 3)
    as_lists = list(zip(X, true.tolist(), strict=True))
    for source in (
        listed("path,age,weight,height", [",".join(map(str, row)) for row in true]),
        data.TensorDataset(X, torch.tensor(true)),
        data.DataLoader(as_lists, 3),  # As many images as outputs: a batch's labels are square.
    ):
        run = bicam.scan(model, source, tmp_path / "run", target="weight")
        assert column(run, "true_value") == true[:, 1].tolist()
        assert_same(column(run, "map"), bicam.explain(model, X, target=1).values[:, 0])
    (worst,) = scored.photos_of(run.report(loaded(Then(), labels=scored.VALUES), limit=1))
    assert worst["name"] == "#000000003"
    assert_same(worst["chances"], model.module(X)[3, [1, 0, 2]])
    with pytest.raises(bicam.BicamError, match="give target"):
        bicam.scan(model, X, tmp_path / "run")


def test_an_image_folders_values_are_its_names(tmp_path):
    for age in (18, 25, 100):
        save_photo(tmp_path / f"ages/{age}/a.png", age)
    run = bicam.scan(scored.one_output(), ImageFolder(tmp_path / "ages"), tmp_path / "run")
    assert column(run, "true_value") == [100, 18, 25]


def test_the_command_speaks_of_values(command, listed, tmp_path):
    source = listed("path,height", [1.5, 90, 2, 3])
    words = (
        "scan",
        source,
        "-o",
        "run",
        "-c",
        "height",
        "--report",
        "r.html",
        "--mean-maps",
        "m.png",
    )
    status, out, _ = command(*words, model="scored:regression")
    assert (status, "%" in out, "wrote run, m.png, r.html" in out) == (0, False, True)
    assert f"{Then()(X)[1, 2]:.4g} for 90: {tmp_path / '1.png'}" in out
    summary = json.loads(command(*words, "--json", model="scored:regression")[1])
    assert (summary["reused"], summary["largest_errors"][0]["true_value"]) == (4, 90)
