from dataclasses import FrozenInstanceError, replace
from itertools import combinations

import numpy as np
import pytest
import torch
import zoo
from conftest import noise_photo
from matplotlib.text import Text
from safetensors.torch import save_file
from zoo import assert_same

import bicam
from bicam.palette import colour_limit


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def test_the_ways_to_choose_classes(model):
    photos = [noise_photo(seed) for seed in range(3)]
    everything = bicam.explain(model, photos, classes="all")
    ranked = everything.logits.argsort(1, descending=True)
    for options, classes in [
        ({}, ranked[:, :1].tolist()),
        ({"top": 2}, ranked[:, :2].tolist()),
        ({"versus": ranked[:, 0]}, ranked[:, 1:2].tolist()),
        ({"target": "DOG"}, [[3]] * 3),
        ({"target": torch.tensor([4, 0, 1])}, [[4], [0], [1]]),
        ({"classes": ["kitty", np.int64(0)]}, [[2, 0]] * 3),
    ]:
        result = bicam.explain(model, photos, batch_size=2, **options)
        assert result.classes.tolist() == classes
        if result.versus is None:
            assert_same(result.values, everything.values[torch.arange(3)[:, None], result.classes])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 1, "top": 2}, "only one of"),
        ({"target": [1, 2]}, "2 entries for 1 images"),
        ({"top": 0}, "top must"),
        ({"classes": []}, "empty"),
    ],
)
def test_a_contradictory_question_is_an_error(options, message, model, photo):
    with pytest.raises(bicam.BicamError, match=message):
        bicam.explain(model, photo, **options)


def test_a_long_list_is_batched(model, photo):
    sizes = []
    model.module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert len(bicam.explain(model, [photo] * 300)) == 300
    assert max(sizes) < 300


def test_the_halves_and_their_ratio(model, photo):
    result = bicam.explain(model, photo)
    made = replace(result, values=torch.tensor([[[[3.0, -1.0], [-0.5, 0.0]]]]))
    assert made.positive.tolist() == [[[[3, 0], [0, 0]]]]
    assert made.negative.tolist() == [[[[0, 1], [0.5, 0]]]]
    assert made.pnr.item() == 2
    with pytest.raises(FrozenInstanceError):
        result.values = None


def test_a_saved_explanation_comes_back_whole(model, photo, tmp_path):
    result = bicam.explain(model, [photo, noise_photo(1, (30, 90))], top=2, versus="eel")
    result.save(path := tmp_path / "e.safetensors")
    loaded = bicam.Explanation.load(path)
    assert torch.equal(loaded.heatmap(1, 1), result.heatmap(1, 1))
    assert (loaded.labels, loaded.settings, loaded.geometry) == (
        result.labels,
        result.settings,
        result.geometry,
    )
    assert loaded._repr_png_() == result._repr_png_()
    save_file({}, path, {"bicam": '{"format": "bicam-explanation", "version": 99}'})
    with pytest.raises(bicam.BicamError, match="upgrade bicam"):
        bicam.Explanation.load(path)


def test_a_crop_leaves_a_marked_border_of_zeros(model):
    cropping = bicam.load(model, preprocess=bicam.Preprocess((32, 96), (32, 48)))
    result = bicam.explain(cropping, noise_photo(size=(200, 50)))
    assert result.heatmap().any(0).tolist() == [False] * 50 + [True] * 100 + [False] * 50
    hatched = [p for axes in result.plot().axes for p in axes.patches if p.get_hatch()]
    assert [(p.get_x(), p.get_width()) for p in hatched] == [(0, 50), (150, 50)]


@pytest.mark.parametrize("value", [-1.0, 0.0, 1.0])
def test_red_helps_and_blue_hurts(value, model, photo):
    result = bicam.explain(model, photo)
    picture = (
        replace(result, values=torch.full((1, 1, 4, 6), value)).plot().axes[1].images[0].get_array()
    )
    assert (np.sign(picture[..., 0] - picture[..., 2]) == value).all()


def test_outliers_do_not_set_the_colour_scale():
    values = np.ones(196)
    values[:4] = 1e4
    assert colour_limit(values) == 1


def test_a_normalised_tensor_is_shown_as_its_photo(model):
    pixels, _ = model.preprocess.pixels(noise_photo())
    result = bicam.explain(model, model.preprocess.normalise(pixels))
    assert np.array_equal(result.photos[0], pixels.permute(1, 2, 0))


def test_labels_stay_text_in_a_figure(model, photo):
    odd = r"$\frac{$ <b>"
    result = bicam.explain(bicam.load(model, labels=[odd, *zoo.NAMES[1:]]), photo, target=0)
    assert odd in texts(result.plot())
    assert result._repr_png_()


def test_an_unsigned_method_shows_no_pnr(model, photo):
    figure = bicam.explain(model, photo).plot(bicam.explain(model, photo, method="rollout"))
    assert ["PNR" in text for text in texts(figure) if "p = " in text] == [True, False]


def test_images_are_picked_as_from_an_array(model):
    result = bicam.explain(model, [noise_photo(seed) for seed in range(3)], versus=1)
    mask = torch.tensor([True, False, True])
    for index in ([0, 2], [0, -1], torch.tensor([0, 2]), np.array([0, 2]), mask, slice(0, 3, 2)):
        part = result[index]
        assert torch.equal(part.values, result.values[::2])
        assert (part.photos[1] is result.photos[2], len(part.versus)) == (True, 2)
    assert torch.equal(result[result.pnr.argmax()].pnr[0, 0], result.pnr.max())
    assert len(list(result)) == 3
    with pytest.raises(IndexError):
        result[[3]]
    for index in ("cat", 0.5, (0, 1), [[0]]):
        with pytest.raises(bicam.BicamError, match="image"):
            result[index]


def test_a_panel_names_the_settings_that_were_changed(model, photo):
    usual, thorough = (bicam.explain(model, photo, thorough=value) for value in (False, True))
    figure = usual.plot(thorough, bicam.explain(model, photo, method="bicam", layers=1))
    names = [text.split("  ·")[0] for text in texts(figure) if "p = " in text]
    assert names == ["bicam+", "bicam+ (thorough)", "bicam (layers=1)"]


@pytest.mark.parametrize("versus", [None, 2])
@pytest.mark.parametrize("repeats", [1, 9])
def test_long_titles_keep_their_nouns_and_touch_nothing(versus, repeats, model, photo):
    lead = "a blurry photo, taken at night, of " * repeats
    names = tuple(f"{lead}a {noun}" for noun in ("car", "van", "bus", *"defg"))
    result = bicam.explain(model, [photo, photo], classes=[0, 1], versus=versus)
    figure = replace(result, names=names, synonyms=False).plot()
    title = figure.axes[1].get_title()
    assert "car" in title.split()
    assert title.endswith("car" if versus is None else "bus")
    figure.draw_without_rendering()
    shown = [text for axes in figure.axes for text in (axes.title, *axes.texts) if text.get_text()]
    boxes = [text.get_window_extent() for text in shown]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    if versus:
        assert any(text.get_text().startswith("for car") for text in shown)
