"""The report, in real browsers."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import scored
import torch
import zoo
from conftest import noise_photo, save_photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from zoo import assert_same

import bicam
from bicam.labels import Labels
from bicam.viewer.packing import distinct_names, short_paths
from bicam.viewer.page import assemble

pytest_plugins = ["browsers"]

ODD = "</script><img src=x onerror=alert(1)> /*DATA*/ /*SCRIPT*/"
PHONE = (390, 664)
in_one_browser = pytest.mark.parametrize("browser", ["chromium"], indirect=True)


def shown(page):
    return torch.tensor(page.evaluate("Array.from(view.values)")).view(4, 6)


def pixels(page):
    width, data = page.evaluate(
        "[$('map').width, Array.from($('map').getContext('2d').getImageData(0, 0, $('map').width, "
        "$('map').height).data)]"
    )
    return np.array(data).reshape(-1, width, 4)[..., :3]


def redness(rgb):
    return rgb[..., 0] - rgb[..., 2]


def saved(page):
    """The PNG's name, its pixels, and the lines written on it, all of which must fit."""
    page.evaluate("""(() => {
        const pens = CanvasRenderingContext2D.prototype, fill = pens.fillText;
        window.written = [];
        pens.fillText = function (text, x, y) {
            written.push([text, x + this.measureText(text).width, y]);
            fill.call(this, text, x, y);
        };
    })()""")
    name, content = page.download()
    picture, written = Image.open(io.BytesIO(content)), page.evaluate("written")
    assert all(right < picture.width and top + 15 < picture.height for _, right, top in written)
    return name, np.asarray(picture, int), list(dict.fromkeys(text for text, *_ in written))


@pytest.fixture(scope="module")
def many():
    """A model with more classes than the list shows, and its classes by rank on two photos."""
    net = zoo.lively(zoo.timm_vit(num_classes=120))
    labels = [f"kind {index}" for index in range(120)]
    model = bicam.load(net, labels=labels, preprocess=zoo.PREPROCESS)
    photos = [noise_photo(0), noise_photo(1)]
    return model, photos, bicam.explain(model, photos).logits.argsort(descending=True).tolist()


@in_one_browser
@pytest.mark.parametrize("method", ["bicam+", "bicam"])
def test_a_class_and_a_contrast_equal_explain(method, show, model, photo):
    page = show(bicam.view(model, photo, method=method))
    page.press("/", *"KITTY")
    assert page.texts("#classes .name") == ["cat, kitty"]
    page.click(".pick")
    cat = bicam.explain(model, photo, target="cat", method=method)
    assert_same(shown(page), cat.values[0, 0], 1e-3)
    page.press("Escape")
    page.click(".against", text="dog")
    assert page.text("#question") == "Why cat, kitty, and not dog?"
    contrast = bicam.explain(model, photo, target="cat", versus="dog", method=method)
    assert_same(shown(page), contrast.values[0, 0], 2e-3)
    pnr = float(re.search(r"PNR (\S+): .*red over .*blue", page.text("#notes"))[1])
    assert pnr == pytest.approx(contrast.pnr.item(), rel=0.01)
    assert "Hatching" not in page.text("#notes")


def test_the_overlay_the_pointer_and_the_pin_follow_a_crop(show, model):
    model = bicam.load(model, preprocess=bicam.Preprocess((40, 96), (32, 48)))
    photo = noise_photo(size=(192, 80))
    page, result = show(bicam.view(model, photo)), bicam.explain(model, photo, classes="all")
    top = int(result.logits.argmax())
    heat, red = result.heatmap(0, top).numpy(), redness(pixels(page))
    assert np.corrcoef(red.ravel(), heat.ravel())[0, 1] > 0.97
    assert not red[heat == 0].any()
    assert "Hatching: cropped away" in page.text("#notes")

    page.point("#map", 120 / 192, 32 / 80)
    assert page.text("#where") == "Row 2, column 5"
    patch = result.values[0, :, 1, 4]
    value = float(page.text("#value").replace("\u2212", "-"))
    assert value == pytest.approx(patch[top].item(), rel=0.06)
    for name, best in (("helped", patch.argmax()), ("hurt", patch.argmin())):
        assert page.text(f"#{name} .name") == zoo.NAMES[best]

    page.click("#map", 120 / 192, 32 / 80)
    page.point("#map", 0.3, 0.8)
    page.click("#hurt button")
    assert page.text("#question") == f"Why {zoo.NAMES[patch.argmin()]}?"
    assert page.text("#where") == "Row 2, column 5"
    page.click("#map", 120 / 192, 32 / 80)
    page.point("#map", 0.3, 0.8)
    assert page.text("#where") == "Row 4, column 1"


def test_the_halves_the_opacity_and_the_bare_photo_are_shown_and_saved(show, model, photo):
    model = bicam.load(model)
    page = show(bicam.view(model, photo, method="bicam:layers=1"))
    page.click("#show span", text="Hurts")
    strong = redness(pixels(page))
    assert strong.max() == 0
    page.click("#opacity", 0.3)
    weak = redness(pixels(page))
    assert strong.min() < weak.min() < 0
    name, picture, lines = saved(page)
    assert name.endswith("-hurts.png")
    assert redness(picture[110:650]).min() == pytest.approx(weak.min(), abs=4)
    assert redness(picture).max() <= 2  # Nor has the scale a red half.
    assert any(line.startswith("Hurts only") for line in lines)
    assert lines[-1] == f"Model: {model.name}  \u00b7  Method: bicam:layers=1"

    page.click("#show span", text="Photo")
    assert np.abs(pixels(page) - np.asarray(noise_photo())).mean() < 10
    assert "The photo alone, without the map." in saved(page)[2]


def test_a_mistake_names_both_classes_whatever_is_on_the_map(show, many):
    model, photos, (order, _) = many
    chances = 100 * bicam.explain(model, photos[0]).probabilities[0]
    page = show(bicam.view(model, photos[0], truth=[order[99]], top=60))
    assert page.text("#question") == f"Why kind {order[0]}, and not kind {order[99]}?"
    assert page.text(".rival .rank") == "100"
    page.press("Escape", "ArrowDown")
    predicted, true, chosen = facts = page.texts("#facts li")
    assert predicted == f"Predicted: kind {order[0]} {chances[order[0]]:.1f}%"
    small = re.fullmatch(rf"True: kind {order[99]} (\S+)%, rank 100 of 120", true)[1]
    assert float(small.replace("\u2212", "-")) == pytest.approx(chances[order[99]].item(), rel=0.05)
    assert re.fullmatch(rf"kind {order[1]} \S+, rank 2 of 120", chosen)
    assert saved(page)[2][1:4] == facts
    assert page.evaluate("[0.00012, 3.2e-9].map(percent)") == ["0.012%", "3.2e\u22127%"]


def test_a_link_reload_and_back_restore_the_view_and_its_controls(show, many):
    model, photos, (_, order) = many
    report = bicam.view(model, photos)

    def everything():
        page.settle()
        controls = "[$('show').querySelector(':checked').value, $('opacity').value]"
        words = page.texts("#position, #question, #where, .chosen .name, .rival .name")
        return words, page.evaluate(controls), pixels(page).tolist(), page.sees(".chosen")

    page = show(report)
    first = everything()
    page.press("]", "/", *f"kind {order[110]}", "Enter", "Escape")
    page.click(".against", text=f"kind {order[2]}")
    page.click("#show span", text="Helps")
    page.click("#opacity", 0.3)
    page.press("Shift+ArrowLeft")
    words, controls, drawn, _ = everything()
    address = page.evaluate("location.hash")
    assert address.startswith(f"#photo=2&class={order[110]}&versus={order[2]}&show=helps")

    page.press("[")
    page.click("#show span", text="Both")
    page.evaluate("history.back()")
    page.wait("view.number === 1")
    assert everything() == (words, controls, drawn, True)
    page.reload()
    assert everything() == (words, controls, drawn, True)
    page.evaluate("history.go(-3)")
    page.wait("view.number === 0")
    assert everything() == first
    show(report, address)
    assert everything() == (words, controls, drawn, True)
    show(report, "#photo=9&class=500&versus=x&show=]&opacity=-1&patch=24")
    assert everything() == first


def test_search_puts_the_exact_name_first(show, model, photo):
    by_rank = ["tiger, Panthera tigris", "antelope", "ant hill", "emmet, ant", "Ant", "bee", "eel"]
    ranks = bicam.explain(model, photo).logits[0].argsort(descending=True).argsort()
    page = show(bicam.view(bicam.load(model, labels=[by_rank[r] for r in ranks]), [photo] * 2))
    page.press("/", *"ant")
    assert page.texts("#classes .name") == by_rank[4::-1]
    page.press("Enter")
    assert page.text("#question") == "Why Ant?"
    page.press("ArrowDown")
    assert page.text("#question") == "Why emmet, ant?"
    page.press("/", *"eel", "ArrowDown")
    page.click("#next")
    assert (page.text(".chosen .name"), page.sees(".chosen")) == (by_rank[0], True)


def test_esc_up_and_down_work_wherever_the_focus_is(show, many):
    model, photos, (order, _) = many
    page = show(bicam.view(model, photos), f"#class={order[49]}")
    for target in ("#search", "#map", "#opacity", "#show input", "#save", ".chosen .pick", "body"):
        page.evaluate(f"(compare(3), movePin(0, 1), document.querySelector('{target}').focus())")
        page.press("ArrowDown", "ArrowDown", "Escape")
        assert page.text("#question") == f"Why kind {order[51]}?", target
        assert page.sees(".chosen")
        page.press("ArrowUp", "ArrowUp")
        assert page.evaluate("location.hash") == f"#class={order[49]}&photo=1", target


def test_the_keyboard_alone(show, model):
    photos = [noise_photo(0), noise_photo(1)]
    page = show(bicam.view(model, photos))
    page.press("]", "/", *"crane", "Enter", "ArrowDown", "Shift+Tab", "Enter")
    assert page.text("#position") == "2 / 2"
    assert ", and not crane" in page.text("#question")
    page.press("Escape")
    second = 5 + int(bicam.explain(model, photos[1]).logits[0, 5:].argmin())
    assert_same(shown(page), bicam.explain(model, photos[1], target=second).values[0, 0], 1e-3)
    page.evaluate("$('map').focus()")
    page.press("ArrowLeft", "Shift+ArrowUp")
    assert page.text("#where") == "Row 2, column 3"


@pytest.mark.parametrize(("size", "notebook"), [(PHONE, False), (PHONE, True), ((700, 700), True)])
def test_the_map_stays_in_view_while_a_class_is_chosen(size, notebook, show, many):
    model, photos, (order, _) = many
    report = bicam.view(model, [photos[0].resize((40, 60)), photos[1]], truth=order[:2])
    page = show(report, size=size, notebook=notebook)
    page.click("#search")
    page.click("#classes li:nth-child(40) .pick")
    assert "rank 40 of" in page.text("#facts")
    assert all(map(page.sees, ("#map", "#question", ".chosen")))
    assert page.box("#map")["height"] > 180
    page.click("#map")
    assert all(map(page.sees, ("#map", "#where")))
    assert page.evaluate("document.documentElement.scrollWidth") <= size[0]


def test_long_and_odd_names_stay_whole_and_stay_text(show, model, tmp_path):
    long = "a close photograph of a small brown bird that sits on a branch in the "
    names = [ODD, f"{long}rain", f"{long}snow", "x" * 120, *zoo.NAMES[4:]]
    report = bicam.view(bicam.load(model, labels=names), save_photo(tmp_path / "<b>&.png"))
    page = show(report, "#class=1&versus=2", PHONE)
    assert sorted(page.texts("#classes .name")) == sorted(names)
    cut = "[...document.querySelectorAll('.name, h1')].some((n) => n.scrollWidth > n.clientWidth)"
    assert not page.evaluate(cut)
    assert page.sees("#map")
    assert f"Why {long}rain, and not {long}snow?" in "".join(saved(page)[2])
    page.click(".pick", text="</script>")
    assert ODD in page.text("#question")
    assert page.text("#path") == f"{tmp_path.name}/<b>&.png"
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE[0]


@in_one_browser
@pytest.mark.parametrize(
    ("method", "photos", "has_all"),
    [("bicam+", 1, True), ("bicam+", 21, False), ("bicam+:fine", 1, False)],
)
def test_a_pooled_model_keeps_all_classes_or_the_likely_and_the_true(
    method, photos, has_all, show, photo
):
    net = zoo.lively(zoo.timm_vit(global_pool="avg", num_classes=100))
    model, fine = bicam.load(net, preprocess=zoo.PREPROCESS), "fine" in method
    last = int(bicam.explain(model, photo).logits.argmin())
    page = show(bicam.view(model, [photo] * photos, truth=[last] * photos, method=method))
    assert ("most likely of 100 classes are kept" not in page.text("#note")) == has_all
    expected = bicam.explain(model, photo, versus=last, fine=fine).values[0, 0]
    assert_same(page.evaluate("Array.from(view.values)"), expected.flatten(), 2e-3)


def test_a_regression_shows_values_and_their_difference(show, photo):
    model = scored.regression()
    result = bicam.explain(model, photo)
    page = show(bicam.view(model, photo, target="weight", truth=[2.5]))
    assert page.text("#question") == "What raises weight?"
    weight = f"{result.scores[0, 1]:.4g}".replace("-", "\u2212")
    assert page.text("#facts") == f"weight {weight} (truly 2.5)"
    text = page.evaluate("$('viewer').innerText").lower()
    assert not any(word in text for word in ("%", "helps", "hurts", "rank", "class"))
    assert_same(shown(page), result.values[0, 1], 1e-3)
    page.click(".against", text="age")
    assert_same(shown(page), result.values[0, 1] - result.values[0, 0], 2e-3)


@in_one_browser
@pytest.mark.parametrize(
    ("truth", "question", "fact"),
    [
        (None, "What raises output?", "\u2212"),
        (torch.tensor([37, 1]), "What raises output?", "(truly 37)"),
        (np.array([np.nan, 2.5]), "What raises output?", "\u2212"),
        (np.array([1.0, 0.0]), "Why class 0, and not class 1?", "Predicted: class 0 100.0%"),
    ],
)
def test_one_output_is_a_value_unless_its_truths_are_classes(truth, question, fact, show, photo):
    page = show(bicam.view(scored.one_output(), [photo] * 2, truth=truth, batch_size=1))
    assert page.text("#question") == question
    assert fact in page.text("#facts")


@in_one_browser
def test_a_sigmoid_that_rejects_every_class_predicts_none(show, photo):
    net = zoo.lively(zoo.timm_vit())
    net.head.bias.data -= 30
    model = bicam.load(net, task="multi-label", preprocess=zoo.PREPROCESS)
    assert show(bicam.view(model, photo)).text("#facts").startswith("Most likely: ")


@in_one_browser
def test_the_page_follows_a_dark_theme(show, model, photo):
    page = show(bicam.view(model, photo))
    page.page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 18, 22)"
    page.page.emulate_media(color_scheme="light")


def test_a_mistake_of_a_scan_has_its_path_from_the_scanned_folder(model, folders, tmp_path):
    (worst,) = scored.photos_of(bicam.scan(model, folders, tmp_path / "run").report(model, limit=1))
    assert worst["folder"].startswith("data/")
    assert (tmp_path / worst["folder"] / worst["name"]).is_file()


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=4), min_size=1, max_size=4))
def test_short_paths_lead_from_one_folder_to_every_file(places):
    paths = [Path("/home/someone/photos", *place).as_posix() for place in places]
    short = short_paths([*paths, "given/as.png"])
    assert short.pop() == "given/as.png"
    assert len({path.removesuffix(end) for path, end in zip(paths, short, strict=True)}) == 1
    assert all("/" in end and "someone" not in end for end in short)


@given(st.lists(st.lists(st.sampled_from(["crane", "Crane", "x" * 40]), min_size=1, max_size=3)))
def test_names_are_distinct_and_never_cut(synonyms):
    names = distinct_names(Labels([", ".join(words) for words in synonyms]))
    assert len({name.casefold() for name in names}) == len(synonyms)
    assert all(name.startswith(words[0]) for name, words in zip(names, synonyms, strict=True))


def test_a_page_without_the_viewer_keeps_its_data_as_text():
    page = assemble([], {"model": ODD})
    assert json.loads(re.search(r'json">(.*?)</script>', page)[1]) == {"model": ODD}


def test_a_photo_with_1000_classes_adds_under_a_megabyte():
    model = bicam.load(
        zoo.lively(zoo.timm_vit(img_size=112, num_classes=1000)),
        preprocess=bicam.Preprocess((112, 112)),
    )
    one, two = (len(bicam.view(model, [bicam.SAMPLE] * count).html) for count in (1, 2))
    assert 1000 * 196 * 4 < two - one < 10**6


def test_the_command_goes_on_past_a_broken_file(command, photo, tmp_path):
    status, out, err = command("view", photo, "gone.png", "-o", "r.html")
    assert (status, "wrote r.html" in out, "gone.png" in err) == (1, True, True)
    assert '"name":"photo.png"' in (tmp_path / "r.html").read_text()


def test_the_command_keeps_as_many_classes_as_asked(command, model, photo, tmp_path):
    assert command("view", photo, "--top", "2", "-o", "r.html")[0] == 0
    (packed,) = re.findall(r'"classes":"([^"]*)"', (tmp_path / "r.html").read_text())
    classes = np.frombuffer(base64.b64decode(packed), "<i4").tolist()
    assert classes == model.predict(photo)[0].topk(2).indices.tolist()
