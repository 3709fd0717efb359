"""The audit's page, in real browsers."""

import base64
import io
from pathlib import Path

import marked
import numpy as np
import pytest
import torch
from PIL import Image
from zoo import assert_same

import bicam
from bicam.auditing import page as audit_page
from bicam.viewer import Report

pytest_plugins = ["browsers"]

ODD = "</script><img src=x onerror=alert(1)> /*DATA*/"
in_one_browser = pytest.mark.parametrize("browser", ["chromium"], indirect=True)


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """One warm photo is filed as cold, and the marked class has markup for a name."""
    root = tmp_path_factory.mktemp("audit")
    marked.save_photos(root / "photos", 8)
    (root / "photos/warm/0.png").rename(root / "photos/cold/<b>.png")
    model = marked.model(["cold", "warm", ODD])
    return model, bicam.audit(model, root / "photos", root / "audit", class_map={"marked": 2})


def page_of(result):
    return Report(result.page.read_text(encoding="utf-8"))


def test_the_overview_leads_to_a_photo_and_back(show, audited):
    model, result = audited
    page, first = show(page_of(result)), result.findings[0]
    assert page.text("#accuracy") == "95.8%"
    assert page.texts("#confusions li") == ["cold taken for warm: 1 photo"]
    assert "Only a person can judge whether a pattern is legitimate" in page.text("#caution")
    assert page.texts("#findings h3") == [
        f"{n}. {f.label}" for n, f in enumerate(result.findings[:5], 1) if f.confirmed
    ]
    assert page.text(".finding .lead") == first.sentences[0]
    assert f"“{ODD}”" in first.sentences[0]
    assert f"found in {first.share:.0%} of the photos" in page.text(".finding")
    assert all(map(page.sees, ("#accuracy", "#caution", ".finding")))
    assert str(result.page.parent.parent) not in page_of(result).html

    page.click(".crops button:nth-child(2)")
    page.settle()
    path = first.examples[1].path
    assert page.text("#path") == f"photos/marked/{Path(path).name}"
    assert page.text("#question") == f"Why {ODD}?"
    shown = torch.tensor(page.evaluate("Array.from(view.values)")).view(6, 6)
    assert_same(shown, bicam.explain(model, path).values[0, 0], 1e-3)
    # The outline is the whole mask's. The model sees the photo's middle 96 pixels.
    rows, cols = np.nonzero(first.masks[1])
    ends = np.array([cols.min(), rows.min(), cols.max() + 1, rows.max() + 1])
    outline, photo = page.box("#outline .edge"), page.box("#map")
    corners = [
        (outline[side] - photo[start]) * marked.SIZE[0] / photo["width"]
        for side, start in zip(("left", "top", "right", "bottom"), ("left", "top") * 2, strict=True)
    ]
    assert corners == pytest.approx(ends * 96 / len(first.masks[1]) + (16, 0, 16, 0), abs=1.5)

    page.reload()
    page.settle()
    assert page.text("#path").endswith(Path(path).name)
    page.press("]")
    assert page.text("#path").endswith(Path(first.examples[2].path).name)
    page.press("Escape")
    assert page.sees(".finding")
    page.evaluate("history.back()")
    page.wait("!$('viewer').hidden")
    page.click("#back")
    assert page.sees(".finding")


@in_one_browser
def test_what_is_not_confirmed_is_set_apart(show, audited):
    page = show(page_of(audited[1]))
    doubtful = sum(not finding.confirmed for finding in audited[1].findings)
    assert f"{doubtful} patterns that were not confirmed" in page.text("#more summary")
    page.click("#more summary")
    leads = page.texts("#others .unconfirmed .lead")
    assert [lead.startswith("Not confirmed") for lead in leads] == [True] * doubtful


@in_one_browser
def test_the_crops_show_the_mark(show, audited):
    page = show(page_of(audited[1]))
    sources = page.evaluate("[...findingCards[0].querySelectorAll('img')].map((img) => img.src)")
    assert len(sources) == 6
    for source in sources:
        crop = np.asarray(Image.open(io.BytesIO(base64.b64decode(source.split(",")[1]))), int)
        # Only the mark has white stripes, and they are 4% of a photo.
        assert (crop.min(2) > 200).mean() > 0.06


@in_one_browser
@pytest.mark.parametrize("notebook", [False, True])
def test_on_a_phone_and_in_a_notebook(notebook, show, audited):
    result = audited[1]
    page = show(result if notebook else page_of(result), size=(390, 700), notebook=notebook)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.click("#more summary")
    page.click("#others .finding:last-child .link")
    page.settle()
    assert page.text("#chooser h3") == f"{len(result.findings)}. {result.findings[-1].label}"
    assert page.sees("#map")
    page.click("#back")
    assert page.sees("#others .finding:last-child .link")


@in_one_browser
def test_it_says_what_it_leaves_out(show, audited, tmp_path, monkeypatch):
    monkeypatch.setattr(audit_page, "MOST_FINDINGS", 7)
    model, result = audited
    readout = model.infer(bicam.images.Inputs(torch.zeros(1, 3, 48, 48))).readout
    many = audit_page.page_of(result.findings[:1] * 9, result.scan, "model", readout, 0)
    page = show(many, "#photo=42")
    page.press("Escape")
    assert page.sees("#others .finding:last-child .link")
    assert "the first 7 of 9 findings" in page.text("#limits")

    page = show(page_of(bicam.audit(model, [marked.photo(0, 0)[0]], tmp_path)), "#photo=1")
    assert page.text("#accuracy") == "Unknown"
    assert page.text("#findings") == "No pattern recurs in enough photos of a class."
    assert "1 class had too few photos" in page.text("#limits")
