"""`check`, against removals made by hand."""

import json
from dataclasses import replace

import pytest
import scored
import torch
import torch.nn.functional as F
import zoo
from conftest import noise_photo
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text
from zoo import assert_same

import bicam
from bicam.evaluation.checking import Check, removed_cells

PHOTOS = [noise_photo(seed) for seed in range(3)]
X = scored.tensors(PHOTOS)


class Corner(scored.Then):
    """Almost all of its value comes from the first four cells."""

    def forward(self, pixels):
        return self.net(pixels) + pixels[..., :16, :16].sum((1, 2, 3))[:, None]


def without(image, values, largest, share=0.15):
    cells = values.flatten().topk(round(share * values.numel()), largest=largest).indices
    kept = torch.ones(values.numel()).index_fill(0, cells, 0).view_as(values)
    return (image * kept.kron(torch.ones(8, 8)))[None]


@pytest.mark.parametrize(
    ("build", "question", "score"),
    [
        (zoo.small_model, {"classes": [3, 1]}, lambda z, c: z.softmax(1)[0, c]),
        (zoo.small_model, {"target": 1, "versus": 2}, lambda z, c: (z[0, c] - z[0, 2]).sigmoid()),
        (scored.regression, {}, lambda z, c: z[0, c]),
        (scored.one_output, {}, lambda z, _: z[0, 0]),
    ],
)
def test_the_scores_are_the_models_own_without_those_cells(build, question, score):
    model = build()
    result = bicam.explain(model, PHOTOS, **question)
    found = bicam.check(model, PHOTOS, result, batch_size=2)
    for image, columns in enumerate(result.classes):
        for index, column in enumerate(columns):
            values = result.values[image, index]
            runs = X[[image]], without(X[image], values, True), without(X[image], values, False)
            ours = (found.before, found.without_red, found.without_blue)
            for scores, pixels in zip(ours, runs, strict=True):
                assert_same(scores[image, index], score(model.module(pixels), column).detach())
            draws = ~removed_cells(values, 0.15, 0)[2:, None]
            outputs = model.module(X[image] * draws.float().kron(torch.ones(8, 8))).detach()
            mean = sum(score(row, column) for row in outputs.split(1)) / 3
            assert_same(found.without_random[image, index], mean)


def test_a_cosine_is_checked_against_the_whole_partner(model):
    result = bicam.compare(model, *PHOTOS[:2])
    found = bicam.check(model, PHOTOS[:2], result, batch_size=1)
    embed = bicam.load(model, task="embedding").predict
    assert_same(found.before, result.scores)
    for own, other in ((0, 1), (1, 0)):
        after = embed(without(X[own], result.values[own, 0], True))
        assert_same(found.without_red[own], F.cosine_similarity(after, embed(X[[other]])))


def test_other_inputs_follow_their_images():
    model, rows = scored.loaded(scored.Fusion(), task="regression"), scored.rows_for_fusion(3)
    result = bicam.explain(model, PHOTOS, inputs=rows, target=1)
    found = bicam.check(model, PHOTOS, result, inputs=rows, batch_size=2)
    pixels = torch.cat([without(x, v[0], True) for x, v in zip(X, result.values, strict=True)])
    assert_same(found.without_red[:, 0], model.module(pixels, **rows)[:, 1].detach())


def test_a_map_takes_six_passes_and_a_wrong_one_is_called_out():
    model = scored.loaded(Corner(), task="regression")
    values = torch.zeros(1, 1, 4, 6)
    values[..., :2, :2] = 1
    image = torch.ones(3, 32, 48)
    result = replace(bicam.explain(model, image, target=0), values=values)
    passes = []
    model.module.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    found = bicam.check(model, image, result)
    assert sum(passes) == 6
    assert found.beats_random
    assert "no more than random" not in found.verdict()
    wrong = bicam.check(model, image, replace(result, values=-values))
    assert wrong.verdict().endswith("red did no more than random")
    shown = [text.get_text() for axes in wrong.plot().axes for text in axes.texts]
    assert f"{wrong.before.item():.4g} becomes {wrong.without_red.item():.4g}: no more" in " ".join(
        shown
    )


@given(st.integers(2, 9), st.integers(5, 9), st.floats(0.1, 0.5), st.integers(0, 99))
def test_every_removal_is_of_one_size(rows, cols, share, seed):
    values = torch.randint(3, (rows, cols), generator=torch.Generator().manual_seed(seed)).float()
    red, blue, *_ = removed = removed_cells(values, share, seed)
    assert removed.sum((1, 2)).tolist() == [round(share * rows * cols)] * 5
    assert values[red].min() >= values[~red].max()
    assert values[blue].max() <= values[~blue].min()


def test_bad_input_names_its_cause(model):
    result = bicam.explain(model, PHOTOS[:2])
    for images, share, cause in [
        (PHOTOS, 0.15, "maps for 2 images"),
        (PHOTOS[1:], 0.15, "other images"),
        (PHOTOS[:2], 0.001, "takes 0 of"),
        (PHOTOS[:2], 15, "from 0 to 1"),
    ]:
        with pytest.raises(bicam.BicamError, match=cause):
            bicam.check(model, images, result, share=share)


@pytest.mark.parametrize("output", [".", "one.png", "one.safetensors"])
def test_the_command_checks_each_map(command, model, photo, output):
    wanted = bicam.check(model, photo, bicam.explain(model, photo, top=2))
    status, out, _ = command("explain", photo, "--top", 2, "--check", "--json", "-o", output)
    maps = json.loads(out)["images"][0]["maps"]
    assert status == 0
    assert_same([entry["check"]["without_red"] for entry in maps], wanted.without_red[0])
    assert " without red, " in command("explain", photo, "--check", "-o", output)[1]


def curves(model, images, maps, **options):
    return bicam.faithfulness(model, images, maps, steps=2, **options)


@pytest.mark.parametrize("test", [bicam.check, curves])
def test_another_models_explanation_is_refused(test, model):
    result = bicam.explain(model, PHOTOS)
    renamed = bicam.load(zoo.small_model(1), labels=zoo.NAMES[::-1])
    for other, cause in [
        (zoo.small_model(1), "another model"),
        (bicam.randomised(model, "head"), "another model"),
        (renamed, "other classes"),
        (scored.regression(), "other outputs"),
    ]:
        with pytest.raises(bicam.BicamError, match=cause):
            test(other, PHOTOS, result)


@pytest.mark.parametrize("test", [bicam.check, curves])
@pytest.mark.parametrize("build", [zoo.small_model, scored.regression])
def test_the_same_model_passes_in_another_dtype_or_with_no_labels(test, build):
    model = build()
    halved = bicam.load(model, dtype="bfloat16")
    test(halved, PHOTOS, bicam.explain(model, PHOTOS))
    test(model, PHOTOS, bicam.explain(halved, PHOTOS))
    test(model.module, X, bicam.explain(model, PHOTOS))


def test_another_models_maps_are_tested_as_values(model):
    result = bicam.explain(zoo.small_model(1), PHOTOS)
    found = curves(model, PHOTOS, result.values, target=result.classes[:, 0])
    assert_same(found.mif["logit"][..., 0], model.predict(PHOTOS).gather(1, result.classes))


def test_a_comparison_needs_its_own_model_and_whole_pairs(model):
    pairs = bicam.compare(model, PHOTOS[0], PHOTOS[1:])
    photos = [PHOTOS[number] for number in (0, 1, 0, 2)]
    bicam.check(bicam.load(model, dtype="bfloat16"), photos, pairs)
    with pytest.raises(bicam.BicamError, match="another model"):
        bicam.check(zoo.small_model(1), photos, pairs)
    with pytest.raises(bicam.BicamError, match="in pairs"):
        bicam.check(model, photos[1:3], pairs[1:3])


def test_each_photo_is_decoded_once(model, monkeypatch):
    result, decoded, apply = bicam.explain(model, PHOTOS), [], bicam.Preprocess.apply
    monkeypatch.setattr(bicam.Preprocess, "apply", lambda *a: decoded.append(a) or apply(*a))
    bicam.check(model, PHOTOS, result)
    assert len(decoded) == len(PHOTOS)


def texts(figure):
    return " ".join(text.get_text().replace("\n", " ") for text in figure.findobj(Text))


@pytest.mark.parametrize(
    ("before", "red", "random", "doubt"),
    [
        (0.999, 0.9968, 0.9972, "nearly nothing"),
        (0.999, 0.998, 0.997, "no more than random"),
        (0.999, 0.8, 0.997, None),
        (1e-4, 1e-6, 1e-4, None),
    ],
)
def test_a_map_that_did_nearly_nothing_is_called_out(before, red, random, doubt, model):
    scores = torch.tensor([before, red, before, random]).view(4, 1, 1)
    found = Check(bicam.explain(model, PHOTOS[0]), 0.15, 0, *scores)
    assert found.verdict().endswith(f"red did {doubt}" if doubt else "without random")
    for words in ("nearly nothing", "no more than random"):
        assert (words in texts(found.plot())) == (words == doubt)


def test_a_contrast_says_what_its_numbers_are(model):
    result = bicam.explain(model, PHOTOS[0], target="dog", versus="eel")
    found, (dog, eel) = bicam.check(model, PHOTOS[0], result), result.probabilities[0, 3:5]
    subject = 'the probability of "dog", with "eel" as the only other choice'
    assert found.verdict().startswith(f"{subject}: {dog / (dog + eel):.3g} becomes")
    shown = texts(found.plot())
    for words in (subject, f"p = {dog:.3g} vs {eel:.3g}", "for dog +", " for eel"):
        assert words in shown
