import csv
import json
from itertools import product

import numpy as np
import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st
from layouts import make_imagenet, make_voc
from scipy import stats
from zoo import assert_same

import bicam
from bicam.errors import NotFiniteError
from bicam.files import save_records
from bicam.runs import read_rows, shard_paths
from bicam.statistics import Ranking, interval


def plain_curve(module, image, values, target, descending, counts):
    order, curve = values.flatten().argsort(descending=descending).tolist(), []
    for count in counts:
        removed = image.clone()
        for row, col in (divmod(cell, 6) for cell in order[:count]):
            removed[:, 8 * row : 8 * row + 8, 8 * col : 8 * col + 8] = 0
        curve.append(module(removed[None]).softmax(1)[0, target].item())
    return torch.tensor(curve)


@pytest.mark.parametrize(("steps", "counts"), [(None, range(25)), (4, range(0, 25, 6))])
def test_the_curves_match_a_plain_loop(steps, counts):
    module, inputs = zoo.build()
    result = bicam.explain(module, inputs, classes=[2, 5])
    found = bicam.faithfulness(module, inputs, result, steps=steps)
    lif, mif = (
        plain_curve(module, inputs[1], result.values[1, 1], 5, d, counts) for d in (False, True)
    )
    assert_same(found.lif["probability"][1, 1], lif)
    assert_same(found.mif["probability"][1, 1], mif)
    assert_same(found.score()[1, 1], torch.trapezoid(lif - mif, dx=1 / (len(counts) - 1)), 1e-3)
    as_tensor = bicam.faithfulness(module, inputs, result.values[:, 1], target=5, steps=steps)
    assert_same(as_tensor.score("logit")[:, 0], found.score("logit")[:, 1])


def test_ties_are_broken_by_the_seed():
    module, inputs = zoo.build()
    a, b, c = (
        bicam.faithfulness(module, inputs, torch.ones(2, 4, 6), seed=s).score() for s in (0, 0, 1)
    )
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


def test_the_fills(model):
    grey = torch.full((1, 3, 32, 48), 0.3)
    blur, black = (
        bicam.faithfulness(model, grey, torch.rand(1, 4, 6), target=1, fill=f).mif["logit"][0, 0]
        for f in ("blur", "black")
    )
    assert_same(blur, blur[:1].expand(25))
    assert_same(black[-1], model.predict(torch.full_like(grey, -1))[0, 1])


def test_localization_by_hand():
    values = torch.tensor([[[4.0, 3, 1, -2], [0, 3, -1, -4]]])
    target, rival = torch.tensor([[[[1, 0, 1, 0], [0, 1, 0, 0]]], [[[0, 0, 0, 1], [0, 0, 0, 1]]]])
    found = {
        name: score.item() for name, score in bicam.localization(values, target, rival).items()
    }
    expected = {
        "pixel_accuracy": 6 / 8,
        "iou": 2 / 4,
        "f1": 2 / 3,
        "precision": 2 / 3,
        "recall": 2 / 3,
        "pointing": 1,
        "average_precision": (1 + 2 / 3 + 3 / 4) / 3,
        "object_red": 1,
        "rival_blue": 1,
        "negative_iou": 1 / 2,
        "negative_precision": 1,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert bicam.localization(values, target, void=values == 3)["iou"].item() == 1 / 2
    assert bicam.localization(values, target, boxes=True)["iou"].item() == pytest.approx(3 / 6)


def test_the_first_threshold_makes_the_masks_and_others_add_their_own_scores():
    values, target = torch.tensor([[[4.0, 3, 1, -2], [0, 3, -1, -4]]]), torch.zeros(1, 2, 4)
    target[0, 0, :3] = 1
    found = bicam.localization(values, target, threshold=[0.2, 0.5, 0.9])
    ious = [found[name].item() for name in ("iou", "iou_at_0.5", "iou_at_0.9")]
    assert ious == pytest.approx([3 / 4, 2 / 4, 1 / 3])
    for bad in (30, [], [0.5, "x"]):
        with pytest.raises(bicam.BicamError, match="threshold"):
            bicam.localization(values, target, threshold=bad)


def test_another_threshold_redoes_the_localization_rows_alone(model, tmp_path):
    data, class_map = make_imagenet(tmp_path / "data"), {f"n{i:08}": i for i in range(7)}
    model.module.head.bias.data[0] += 100
    options = {"steps": 2, "class_map": class_map, "output": tmp_path / "run"}
    usual = bicam.evaluate(model, data, **options)
    low = bicam.evaluate(model, data, threshold=[0.01, 0.5], **options)
    assert low.reused == low.total * 6 // 10
    assert low.mean("centre", "iou_at_0.5") == usual.mean("centre", "iou")
    assert low.mean("centre", "recall") > usual.mean("centre", "recall")


def test_a_flat_map_scores_the_objects_share():
    target = torch.zeros(1, 50, 70)
    target[:, :10] = 1
    found = bicam.localization(torch.ones(1, 7, 7), target)
    assert [
        found[name].item() for name in ("iou", "pointing", "average_precision")
    ] == pytest.approx([0.2] * 3)


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 5), min_size=1))
def test_auroc_is_the_chance_of_outranking(clean, attacked):
    ranking = Ranking.between(np.array(clean), np.array(attacked))
    assert ranking.auroc == pytest.approx(
        np.mean([(a > c) + (a == c) / 2 for a, c in product(attacked, clean)])
    )
    precisions = [
        sum(a >= t for a in attacked) / sum(s >= t for s in clean + attacked) for t in attacked
    ]
    assert ranking.average_precision == pytest.approx(np.mean(precisions))


def test_the_interval_is_students():
    values = [0.1, 0.5, 0.4, 0.9]
    mean, margin = interval(values)
    assert (mean - margin, mean + margin) == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )


def test_random_weights_change_the_map_and_not_the_model():
    module, inputs = zoo.build(images=8)
    result, attention = (
        bicam.explain(module, inputs, target=1, method=m) for m in ("bicam+", "rollout")
    )
    assert (
        bicam.similarity(result, bicam.explain(bicam.randomised(module), inputs, target=1)).mean()
        < 0.5
    )
    new_head = bicam.randomised(module, "head")
    assert (
        bicam.similarity(attention, bicam.explain(new_head, inputs, method="rollout")).min() > 0.999
    )
    assert torch.equal(result.values, bicam.explain(module, inputs, target=1).values)


def test_evaluate_equals_the_functions_and_pairs_the_methods(model, folders):
    result = bicam.evaluate(
        model, folders, methods=["bicam+", "agcam"], metrics=["faithfulness", "sanity"], steps=4
    )
    paths = sorted(folders.rglob("*.png"))
    target = [path.parent.name for path in paths]
    ours, theirs = (
        bicam.faithfulness(
            model, paths, bicam.explain(model, paths, target=target, method=m), steps=4
        ).score()[:, 0]
        for m in ("bicam+", "agcam")
    )
    records = {r["method"]: r for r in result.records if r["score"] == "faithfulness"}
    assert list(records) == ["bicam+", "agcam", "random", "centre", "whole image"]
    assert (records["bicam+"]["n"], records["bicam+"]["mean"]) == (
        12,
        pytest.approx(ours.mean().item(), abs=1e-5),
    )
    assert (records["agcam"]["difference"], records["agcam"]["difference_margin"]) == pytest.approx(
        interval(theirs - ours), abs=1e-5
    )
    for part in ("head", "all"):
        real, random = (
            bicam.explain(each, paths, target=target, method="agcam").values.flatten(1)
            for each in (model, bicam.randomised(model, part))
        )
        alike = [stats.spearmanr(a, b).statistic for a, b in zip(real, random, strict=True)]
        assert result.mean("agcam", f"random_{part}") == pytest.approx(np.mean(alike), abs=1e-3)


@pytest.mark.parametrize("lead", [0, 40])
def test_the_removal_rates_match_a_plain_loop_even_where_the_probability_is_one(
    model, folders, lead
):
    model.module.head.bias.data[1] += lead
    paths, changes = sorted(folders.rglob("*.png")), []
    result = bicam.explain(model, paths, target=[path.parent.name for path in paths])
    for path, values, target in zip(paths, result.values, result.classes[:, 0], strict=True):
        images = model.preprocess.apply(path).input.repeat(3, 1, 1, 1)
        order = values.flatten().argsort().tolist()
        for image, cells in zip(images[1:], (order[-4:], order[:4]), strict=True):
            for row, col in (divmod(cell, 6) for cell in cells):
                image[:, 8 * row : 8 * row + 8, 8 * col : 8 * col + 8] = 0
        logits = model.module(images).detach()
        odds = logits[:, target] - logits[:, torch.arange(7) != target].logsumexp(1)
        changes.append([odds[1] < odds[0], odds[2] > odds[0]])
    found = bicam.evaluate(model, folders, metrics="removal")
    rates = [found.mean("bicam+", score) for score in ("red_lowers", "blue_raises")]
    assert rates == pytest.approx(np.mean(changes, 0))


def test_every_photo_counts_once_in_place_of_the_pairs(tmp_path):
    from bicam.datasets import cases_of, open_dataset

    data = open_dataset(make_voc(tmp_path), "val", masks=True)
    cases = cases_of(data, slice(None), every_photo=True)
    assert [(c.samples, c.target) for c in cases] == [((s,), s.classes[0]) for s in data.samples]


def test_the_controls_can_be_left_out_and_added_later(model, folders, tmp_path):
    options = {"metrics": "faithfulness", "steps": 2, "output": tmp_path / "run"}
    alone = bicam.evaluate(model, folders, controls=False, **options)
    assert ({r["method"] for r in alone.records}, [*alone.curves]) == ({"bicam+"}, ["bicam+"])
    whole = bicam.evaluate(model, folders, **options)
    assert (alone.total, whole.reused, whole.total) == (12, 12, 36)


def test_boxes_count_correct_photos_only(model, tmp_path):
    model.module.head.bias.data[0] += 100
    class_map = {f"n{index:08}": index for index in range(7)}
    result = bicam.evaluate(
        model, make_imagenet(tmp_path), metrics="localization", class_map=class_map
    )
    assert {record["n"] for record in result.records} == {2}
    assert result.mean("whole image", "iou") == pytest.approx(700 / 2400, abs=0.01)
    none = bicam.evaluate(model, tmp_path, photos=slice(1, 3), steps=2, class_map=class_map)
    assert {r["metric"] for r in none.records} == {"faithfulness", "removal"}
    assert len(none.failed) == 1


def test_the_command_goes_on_and_writes_tables_and_curves(command, tmp_path):
    (tmp_path / "map.csv").write_text("name,class\ncat,kitty\n")
    words = (
        "evaluate",
        make_voc(tmp_path / "voc"),
        "--task",
        "multi-label",
        "--steps",
        3,
        "--class-map",
        "map.csv",
        "-o",
        "run",
    )
    _, out, _ = command(*words, "--limit", 2)
    assert all(
        text in out for text in ("n = 2", "negative_iou", "rival_blue", "whole image", "paired")
    )
    status, out, _ = command(*words, "--json", "--table", "t.csv", "--plot", "c.png")
    keys = [row["key"] for row in read_rows(shard_paths("run"))]
    assert (status, len(keys), len(set(keys))) == (0, 60, 60)
    table = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [float(row["mean"]) for row in table] == [record["mean"] for record in json.loads(out)]
    assert (tmp_path / "c.png").stat().st_size > 10_000
    assert "reused 0 of 60 rows" in command(*words, "--fill", "blur")[1]


def test_text_starts_no_formula_in_a_csv(tmp_path):
    save_records(tmp_path / "t.csv", [{"image": "=1+1.png", "score": -1.5}])
    assert (tmp_path / "t.csv").read_text().split() == ["image,score", "'=1+1.png,-1.5"]


def test_a_limit_does_not_make_a_class_maps_rows_unknown(model, folders):
    bicam.evaluate(model, folders, limit=1, steps=2, class_map={"kitty": "ant"})
    with pytest.raises(bicam.BicamError, match="'Kitty' matches no"):
        bicam.evaluate(model, folders, limit=1, steps=2, class_map={"Kitty": "ant"})


@pytest.mark.parametrize("failing", ["bicam+", "agcam"])
def test_a_photo_on_which_one_method_fails_counts_for_none(failing, model, folders, monkeypatch):
    options = {"methods": ["bicam+", "agcam"], "steps": 2}
    first = min(folders.rglob("*.png"))
    bad = model.preprocess.apply(first).input

    def explain(model, inputs, **options):
        if options["method"] == failing and any(torch.equal(x, bad) for x in inputs):
            raise NotFiniteError("the map holds NaN")
        return bicam.explain(model, inputs, **options)

    monkeypatch.setattr("bicam.evaluation.job.explain", explain)
    found = bicam.evaluate(model, folders, **options)
    assert str(first) in found.failed[0]
    first.unlink()
    wanted = bicam.evaluate(model, folders, **options)
    for ours, theirs in zip(found.records, wanted.records, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)
    assert_same(*(each.curves["random"]["mif_logit"] for each in (found, wanted)))


def test_a_method_that_fails_on_every_photo_leaves_the_others(model, folders, monkeypatch):
    def explain(model, inputs, **options):
        if options["method"] == "agcam":
            raise NotFiniteError("the map holds NaN")
        return bicam.explain(model, inputs, **options)

    monkeypatch.setattr("bicam.evaluation.job.explain", explain)
    found = bicam.evaluate(model, folders, methods=["bicam+", "agcam"], steps=2, controls=False)
    assert {(record["method"], record["n"]) for record in found.records} == {("bicam+", 12)}
    assert found.failed
