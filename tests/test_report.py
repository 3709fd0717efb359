"""The report, in a real browser."""

import shutil

import numpy as np
import pytest
import scored
import torch
import zoo
from conftest import noise_photo, save_photo
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from zoo import assert_same

import bicam

ODD = "</script><img src=x onerror=alert(1)> /*DATA*/"


@pytest.fixture(scope="module")
def browser():
    if not (
        path := next(
            filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
        )
    ):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Open a report. Any script error, dialog or request fails the test."""
    faults, pages = [], []

    def open_page(report, **options):
        report.save(tmp_path / "report.html")
        pages.append(page := browser.new_page(offline=True, **options))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.locator("#question")).to_contain_text("?")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def shown(page):
    return torch.tensor(page.evaluate("Array.from(values)")).view(4, 6)


def redness(page):
    """Red less blue for each pixel of the canvas."""
    width, data = page.evaluate(
        "[$('map').width, Array.from($('map').getContext('2d').getImageData(0, 0, $('map').width, "
        "$('map').height).data)]"
    )
    pixels = np.array(data).reshape(-1, width, 4)
    return pixels[..., 0] - pixels[..., 2]


def row(page, name):
    return page.locator("#classes li", has_text=name)


@pytest.mark.parametrize("method", ["bicam+", "bicam"])
def test_a_class_and_a_contrast_equal_explain(method, show, model, photo):
    page = show(bicam.view(model, photo, method=method))
    page.fill("#search", "KITTY")
    expect(page.locator("#classes li")).to_have_count(1)
    page.click(".pick")
    assert_same(
        shown(page), bicam.explain(model, photo, target="cat", method=method).values[0, 0], 1e-3
    )
    page.fill("#search", "")
    row(page, "dog").locator(".against").click()
    expect(page.locator("#question")).to_have_text("Why cat, kitty, and not dog?")
    assert_same(
        shown(page),
        bicam.explain(model, photo, target="cat", versus="dog", method=method).values[0, 0],
        2e-3,
    )


def test_the_overlay_and_the_pointer_follow_a_crop(show, model):
    model = bicam.load(model, preprocess=bicam.Preprocess((40, 96), (32, 48)))
    photo = noise_photo(size=(192, 80))
    page, result = show(bicam.view(model, photo)), bicam.explain(model, photo, classes="all")
    top = int(result.logits.argmax())
    heat = result.heatmap(0, top).numpy()
    assert np.corrcoef(redness(page).ravel(), heat.ravel())[0, 1] > 0.97
    assert not redness(page)[heat == 0].any()

    box = page.locator("#map").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 120 / 192, box["y"] + box["height"] * 32 / 80)
    expect(page.locator("#where")).to_have_text("Row 2, column 5")
    patch = result.values[0, :, 1, 4]
    assert float(page.inner_text("#value").replace("\u2212", "-")) == pytest.approx(
        patch[top].item(), rel=0.06
    )
    for name, best in (("helped", patch.argmax()), ("hurt", patch.argmin())):
        expect(page.locator(f"#{name} .name").first).to_have_text(zoo.NAMES[best])


def test_the_halves_the_opacity_and_saving(show, model, photo):
    page = show(bicam.view(model, photo))
    page.locator("#show").get_by_text("Hurts", exact=True).click()
    strong = redness(page)
    assert strong.max() == 0
    page.fill("#opacity", "0.3")
    assert strong.min() < redness(page).min() < 0
    with page.expect_download() as download:
        page.click("#save")
    saved = np.asarray(Image.open(download.value.path()), int)[100:600]
    assert (saved[..., 0] - saved[..., 2]).min() == pytest.approx(redness(page).min(), abs=4)


def test_the_keyboard_alone(show, model):
    photos = [noise_photo(0), noise_photo(1)]
    page = show(bicam.view(model, photos))
    page.keyboard.press("]")
    expect(page.locator("#position")).to_have_text("2 / 2")
    page.keyboard.press("/")
    page.keyboard.type("crane")
    for key in ("Enter", "ArrowDown", "Shift+Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#question")).to_contain_text(", and not crane")
    page.keyboard.press("Escape")
    second = 5 + int(bicam.explain(model, photos[1]).logits[0, 5:].argmin())
    assert_same(shown(page), bicam.explain(model, photos[1], target=second).values[0, 0], 1e-3)
    page.press("#map", "ArrowLeft")
    expect(page.locator("#where")).to_have_text("Row 3, column 3")


def test_labels_and_names_stay_text_on_a_dark_phone(show, model, tmp_path):
    model = bicam.load(model, labels=[ODD, *zoo.NAMES[1:]])
    report = bicam.view(model, save_photo(tmp_path / "<b>&.png"))
    page = show(report, viewport={"width": 360, "height": 700}, color_scheme="dark")
    row(page, "</script>").locator(".pick").click()
    expect(page.locator("#question")).to_contain_text(ODD[:30])
    expect(page.locator("#facts")).to_contain_text("<b>&.png")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 18, 22)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_content(report._repr_html_())
    expect(page.frame_locator("iframe").locator("#question")).to_contain_text("Why")


def test_a_pooled_model_keeps_the_likely_classes_and_the_true_one(show, photo):
    model = bicam.load(
        zoo.lively(zoo.timm_vit(global_pool="avg", num_classes=100)), preprocess=zoo.PREPROCESS
    )
    last = int(bicam.explain(model, photo).logits.argmin())
    page = show(bicam.view(model, photo, truth=[last]))
    expect(page.locator("#note")).to_contain_text("most likely of 100 classes are kept")
    assert_same(shown(page), bicam.explain(model, photo, versus=last).values[0, 0], 2e-3)


def test_a_regression_shows_values_and_their_difference(show, photo):
    model = scored.regression()
    result = bicam.explain(model, photo)
    page = show(bicam.view(model, photo, target="weight", truth=[2.5]))
    expect(page.locator("#question")).to_have_text("What raises weight?")
    weight = f"{result.scores[0, 1]:.4g}".replace("-", "\u2212")
    expect(page.locator("#facts")).to_contain_text(f"{weight} (truly 2.5)")
    assert not any(word in page.inner_text("main").lower() for word in ("%", "helps", "hurts"))
    assert_same(shown(page), result.values[0, 1], 1e-3)
    row(page, "age").locator(".against").click()
    assert_same(shown(page), result.values[0, 1] - result.values[0, 0], 2e-3)


@pytest.mark.parametrize(
    ("truth", "question", "fact"),
    [
        (None, "What raises output?", "\u2212"),
        (torch.tensor([37, 1]), "What raises output?", "(truly 37)"),
        (np.array([np.nan, 2.5]), "What raises output?", "\u2212"),
        (np.array([1.0, 0.0]), "Why class 0, and not class 1?", "100.0%"),
    ],
)
def test_one_output_is_a_value_unless_its_truths_are_classes(truth, question, fact, show, photo):
    page = show(bicam.view(scored.one_output(), [photo] * 2, truth=truth, batch_size=1))
    expect(page.locator("#question")).to_have_text(question)
    expect(page.locator("#facts")).to_contain_text(fact)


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
