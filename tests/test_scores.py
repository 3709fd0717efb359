"""Outputs that are not a classifier's logits."""

import json
from collections import namedtuple

import numpy as np
import plain
import pytest
import scored
import torch
import torch.nn.functional as F
import zoo
from conftest import noise_photo
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scored import Then, loaded
from transformers.modeling_outputs import BaseModelOutputWithPooling
from zoo import assert_same

import bicam
from bicam.models import Readout

PHOTOS = [noise_photo(seed) for seed in range(3)]
X = scored.tensors(PHOTOS)


def texts(figure):
    return " | ".join(text.get_text() for text in figure.findobj(lambda a: hasattr(a, "get_text")))


def test_each_value_has_the_plain_formulas_map_and_no_probability():
    model = scored.regression()
    result = bicam.explain(model, PHOTOS, method="bicam")
    assert result.labels == [scored.VALUES] * 3
    assert_same(result.scores, model.module(X))
    assert result.probabilities.isnan().all()
    for column in range(3):
        assert_same(result.values[0, column], plain.bicam(model.module.net, X[0], column))


@pytest.mark.parametrize("method", ["bicam", "bicam+"])
def test_a_value_takes_the_true_gradient_where_the_head_pools(method):
    module = zoo.lively(zoo.timm_vit(global_pool="avg"))
    exact = {"centring": 0, "smoothing": 0} if method == "bicam+" else {}
    result = bicam.explain(bicam.load(module, task="regression"), X, method=method, **exact)
    assert_same(result.values[0, 1], plain.bicam(module, X[0], 1))


def test_a_value_has_no_rivals():
    alone = bicam.explain(loaded(Then(lambda z: z[:, 1]), task="regression"), PHOTOS)
    assert_same(bicam.explain(scored.regression(), PHOTOS, target="weight").values, alone.values)
    for question in ({"top": 2}, {"versus": 1}):
        with pytest.raises(bicam.BicamError, match="regression has values"):
            bicam.explain(scored.regression(), PHOTOS, **question)


def test_a_saved_config_says_regression(tmp_path):
    module = zoo.lively(zoo.hf("ViT", problem_type="regression"))
    module.save_pretrained(tmp_path)
    result = bicam.explain(tmp_path, X[..., :32])
    assert (result.task, result.values.shape[1]) == ("regression", zoo.CLASSES)
    assert_same(result.scores, module(X[..., :32]).logits)
    result.save(tmp_path / "saved.safetensors")
    assert bicam.Explanation.load(tmp_path / "saved.safetensors").probabilities.isnan().all()


@pytest.mark.parametrize("labels", [None, ["age"]])
def test_one_output_is_explained_as_it_is(labels):
    model = scored.one_output(labels=labels)
    result = bicam.explain(model, PHOTOS[0], method="bicam")
    assert result.labels == [labels or ["output"]]
    assert_same(result.scores, model.module(X[:1]))
    assert_same(result.values[0, 0], plain.bicam(model.module.net, X[0], 0))
    for target, sign in ((0, -1), (1, 1)):
        asked = bicam.explain(model, PHOTOS[0], method="bicam", target=target)
        assert_same(asked.values, sign * result.values)
    drawn = texts(result.plot())
    assert f"value \u2212{-result.scores.item():.4g}" in drawn
    assert ("raises" in drawn, "p =" in drawn, "helps" in drawn) == (True, False, False)


def test_an_attack_takes_one_output_for_a_logit_and_refuses_values():
    assert bicam.attack(scored.one_output(), PHOTOS[0], steps=1)[0].before == "class 0"
    with pytest.raises(bicam.BicamError, match="regression has values"):
        bicam.attack(scored.regression(), PHOTOS[0])


def test_two_labels_make_one_output_a_binary_logit():
    model = loaded(Then(lambda z: z - 3, 1), labels=["well", "ill"])
    result, z = bicam.explain(model, PHOTOS[0]), model.module(X[:1])
    assert result.labels == [["well"]]
    assert_same(result.probabilities, torch.cat([1 - z.sigmoid(), z.sigmoid()], 1))
    as_one_of_many = loaded(Then(lambda z: z.expand(-1, 3), 1), task="multi-label")
    assert_same(result.values, -bicam.explain(as_one_of_many, PHOTOS[0], target=0).values)


@pytest.mark.parametrize("name", ["regression", "one_output"])
def test_the_command_shows_values(name, command, photo):
    values = getattr(scored, name)().module(X[:1])[0].tolist()
    status, out, _ = command("explain", photo, model=f"scored:{name}")
    assert (status, "%" in out) == (0, False)
    assert all(f"= {value:.4g}" in out for value in values)
    _, out, _ = command("explain", photo, "--json", model=f"scored:{name}")
    assert "probability" not in out
    assert_same([entry["value"] for entry in json.loads(out)["images"][0]["maps"]], values)


Heads = namedtuple("Heads", "age kind")
CONTAINERS = {
    "dict": (lambda a, b: {"age": a, "kind": b}, "kind"),
    "tuple": (lambda a, b: (a, b), -1),
    "named": (Heads, "kind"),
    "ModelOutput": (BaseModelOutputWithPooling, "pooler_output"),
}


@pytest.mark.parametrize(("pack", "key"), CONTAINERS.values(), ids=CONTAINERS)
def test_output_picks_from_a_container(pack, key):
    module = Then(lambda z: pack(z[:, :1], z[:, 1:]))
    wanted = bicam.explain(Then(lambda z: z[:, 1:]), X)
    for output in (key, 1, lambda out: out["kind" if type(out) is dict else 1]):
        result = bicam.explain(bicam.load(module, output=output), X)
        assert_same(result.values, wanted.values)
        assert_same(result.probabilities, module.net(X)[:, 1:].softmax(1))
    for output in (None, "height", 2, lambda out: out.nothing):
        with pytest.raises(bicam.BicamError, match=r": \[\d, 1\], .*: \[\d, 2\]"):
            bicam.explain(bicam.load(module, output=output), X)


def test_a_function_of_the_outputs_is_explained():
    model = loaded(Then(), output=lambda z: z[:, 0] - 2 * z[:, 2], task="regression")
    each = bicam.explain(scored.regression(), X).values
    assert_same(bicam.explain(model, X).values[:, 0], each[:, 0] - 2 * each[:, 2])


def test_picking_the_logits_keeps_their_names():
    module = zoo.hf("ViT", id2label=dict(enumerate(zoo.NAMES)))
    assert bicam.load(module, output="logits").labels == tuple(zoo.NAMES)
    assert bicam.load(module, output=lambda out: out.logits.flip(1)).labels is None


@pytest.mark.parametrize("key", ["age", "0"])
def test_the_command_takes_an_output_key(key, command, photo):
    status, _, err = command("explain", photo, model="scored:two_heads")
    assert (status, "'age'" in err, "--output-key" in err) == (1, True, True)
    _, out, _ = command("explain", photo, "--output-key", key, model="scored:two_heads")
    assert f"= {Then()(X)[0, 0]:.4g}" in out


def stable(z, top):
    powers = (z - top).exp()
    return powers / powers.sum(1, keepdim=True)


SOFTMAXES = {
    "method": lambda z: z.softmax(-1),
    "module": torch.nn.LogSoftmax(1),
    "keyword": lambda z: torch.softmax(input=z, dim=1),
    "exp of log": lambda z: F.log_softmax(z, 1).exp(),
    "log of softmax": lambda z: F.softmax(z, 1).log(),
    "logsumexp": lambda z: z - z.logsumexp(1, keepdim=True),
    "by hand": lambda z: stable(z, 0),
    "stable": lambda z: stable(z, z.max(1, keepdim=True).values),
    "detached": lambda z: stable(z, z.detach().amax(1, keepdim=True)),
    "log by hand": lambda z: z - z.exp().sum(1, keepdim=True).log(),
    "reshaped": lambda z: {"scores": z[..., None].softmax(1).double()},
}
SIGMOIDS = {
    "module": torch.nn.Sigmoid(),
    "in place": lambda z: (z + 0).sigmoid_(),
    "log": F.logsigmoid,
    "by hand": lambda z: 1 / (1 + torch.exp(-z)),
    "odds": lambda z: z.exp() / (1 + z.exp()),
    "tanh": lambda z: (1 + (z / 2).tanh()) / 2,
    "softplus": lambda z: -F.softplus(-z),
}


@pytest.mark.parametrize("squash", SOFTMAXES.values(), ids=SOFTMAXES)
def test_a_final_softmax_is_looked_through(squash):
    result = bicam.explain(Then(squash), X)
    assert_same(result.values, bicam.explain(Then(), X).values)
    assert_same(result.probabilities, Then()(X).softmax(1))


@pytest.mark.parametrize("squash", SIGMOIDS.values(), ids=SIGMOIDS)
def test_a_final_sigmoid_is_looked_through(squash):
    result = bicam.explain(Then(squash), X)
    assert_same(result.values, bicam.explain(loaded(Then(), task="multi-label"), X).values)
    assert_same(result.probabilities, Then()(X).sigmoid())


def test_one_sigmoid_is_explained_for_its_class_and_shows_its_probability():
    module = Then(lambda z: (z - 3).sigmoid().squeeze(), 1)
    result = bicam.explain(module, X)
    assert_same(
        result.values, bicam.explain(scored.one_output(labels=["well", "ill"]), X, target=1).values
    )
    assert_same(result.probabilities[:, 1], module(X))
    assert f"p = {module(X)[0]:.3g}" in texts(result.plot())
    as_a_value = bicam.explain(loaded(module, task="regression"), X)
    assert_same(as_a_value.scores[:, 0], module(X))


def test_some_of_the_probabilities_stay_what_they_are():
    some = Then(lambda z: z.sigmoid()[:, 1:])
    assert_same(bicam.explain(some, X).probabilities, some(X))
    second = Then(lambda z: z.softmax(1)[:, 1], 2)
    result = bicam.explain(loaded(second, labels=["well", "ill"]), X, target="ill")
    assert_same(result.probabilities[:, 1], second(X))
    assert_same(result.values, bicam.explain(Then(outputs=2), X, target=1, versus=0).values)


@pytest.mark.parametrize(
    "head", [lambda z: z * z.sigmoid(), lambda z: z.exp(), lambda z: z.tanh(), F.softplus]
)
def test_other_heads_are_taken_as_they_are(head):
    assert_same(bicam.explain(Then(head), X).logits, Then(head)(X))


@pytest.mark.parametrize("head", [lambda z: (z - 12).exp(), lambda z: (z + 12).tanh()])
def test_a_value_that_is_close_to_a_sigmoid_stays_a_value(head):
    assert_same(loaded(Then(head, 1)).predict(X)[:, 1:], Then(head, 1)(X))


def test_a_softmax_in_bfloat16_is_looked_through():
    squashed, bare = (bicam.load(m, dtype="bfloat16") for m in (Then(torch.nn.Softmax(1)), Then()))
    assert_same(bicam.explain(squashed, X).values, bicam.explain(bare, X).values)


@given(st.lists(st.floats(-60, 60), min_size=2, max_size=6))
def test_a_class_against_all_its_rivals_is_its_log_odds(logits):
    z = torch.tensor([logits], dtype=torch.float64)
    others = [np.logaddexp.reduce(np.delete(logits, i)) for i in range(len(logits))]
    found = Readout.of(len(logits), None, None).against_rivals(z, 1)
    assert np.allclose(found[0], np.subtract(logits, others))


def test_faithfulness_follows_a_value_and_a_contrast():
    for model, versus in ((scored.regression(), None), (loaded(Then()), 2)):
        result = bicam.explain(model, PHOTOS, classes=[1, 0], versus=versus)
        curves = bicam.faithfulness(model, PHOTOS, result, steps=4, batch_size=2)
        values = result.values[2, 1]
        kept = values < values.flatten().topk(6).values[-1]
        z = model.module(X[2:] * kept.repeat_interleave(8, 0).repeat_interleave(8, 1))[0]
        if versus is None:
            assert_same(curves.mif["value"][2, 1, 1], z[0])
            assert "probability" not in curves.mif
        else:
            assert_same(curves.mif["logit"][2, 1, 1], z[0] - z[2])
            assert_same(curves.mif["probability"][2, 1, 1], z[[0, 2]].softmax(0)[0])
        (axes,) = curves.plot().axes
        first = curves.mif[axes.get_ylabel()]
        assert_same(axes.lines[0].get_ydata(), first.mean((0, 1)))


def test_faithfulness_refuses_other_images(model):
    result = bicam.explain(model, PHOTOS)
    for others in (PHOTOS[::-1], X.flip(0), X.flip(3)):
        with pytest.raises(bicam.BicamError, match="other images"):
            bicam.faithfulness(model, others, result, steps=2)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(48, 32), (90, 200)])
def test_faithfulness_takes_the_same_images_in_any_form(channels, size):
    steps = bicam.Preprocess((48, 72), (32, 48), mean=[0.4] * channels, std=[0.2] * channels)
    model = bicam.load(Then(in_chans=channels), preprocess=steps)
    photos = [noise_photo(seed, size) for seed in range(4)]
    pixels = torch.stack([steps.input(photo) for photo in photos])
    of_photos, of_pixels = (bicam.explain(model, images) for images in (photos, pixels))
    wanted = bicam.faithfulness(model, photos, of_photos, steps=2).score()
    assert_same(bicam.faithfulness(model, photos, of_pixels, steps=2).score(), wanted)
    assert_same(bicam.faithfulness(model.module, pixels, of_photos, steps=2).score(), wanted)
    other = bicam.faithfulness(bicam.randomised(model), pixels, of_photos.values, steps=2)
    assert not torch.allclose(other.score(), wanted)


def test_faithfulness_takes_a_scans_row_even_without_its_photo(model, tmp_path):
    run = bicam.scan(model, PHOTOS, tmp_path / "run")
    wanted = bicam.faithfulness(model, PHOTOS[1], bicam.explain(model, PHOTOS[1]), steps=2).score()
    for each in (run, bicam.ScanRun(run.folder)):
        row = each.explanation(list(each.rows())[1])
        assert_same(bicam.faithfulness(model, PHOTOS[1], row, steps=2).score(), wanted)
        with pytest.raises(bicam.BicamError, match="other images"):
            bicam.faithfulness(model, PHOTOS[0], row, steps=2)


def test_an_overlay_follows_its_map_colours_and_opacity(model):
    result = bicam.explain(model, PHOTOS, top=2)
    heat = result.heatmap(1, 1).numpy().ravel()

    def colour(first, second, **style):
        image = result.overlay(1, 1, **style)
        assert (image.mode, image.size) == ("RGB", PHOTOS[1].size)
        pixels = np.asarray(image, float)
        return (pixels[..., first] - pixels[..., second]).ravel()

    assert np.corrcoef(colour(0, 2), heat)[0, 1] > 0.97
    assert np.corrcoef(colour(1, 0, cmap="PiYG"), heat)[0, 1] > 0.8
    assert np.abs(colour(0, 2, opacity=0.25) - colour(0, 2, opacity=0.75) / 3).max() < 2
    for style in ({"cmap": "nothing"}, {"opacity": 2}):
        with pytest.raises(bicam.BicamError, match=r"nothing|opacity"):
            result.overlay(**style)


def test_a_map_is_drawn_into_the_users_axes(model):
    result, figure = bicam.explain(model, PHOTOS, top=2), Figure()
    left, right = figure.subplots(1, 2)
    assert result.plot(ax=right, image=1, index=1, cmap="PuOr", opacity=1) is figure
    assert (len(figure.axes), len(left.images), right.get_title()) == (2, 0, result.labels[1][1])
    wanted = np.array(result.overlay(1, 1, cmap="PuOr", opacity=1))
    assert_same(np.asarray(right.images[0].get_array()) * 255, wanted, 3e-3)
