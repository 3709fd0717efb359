"""The page on which the user clicks a word, in real browsers."""

import chatty
import pytest
import torch
from conftest import noise_photo
from zoo import assert_same

import bicam

pytest_plugins = ["browsers"]

ODD = "</script><img src=x onerror=alert(1)> /*DATA*/"
in_one_browser = pytest.mark.parametrize("browser", ["chromium"], indirect=True)


def ask(question="What is here?", answer="A cat, on the table.", **options):
    return bicam.ask(chatty.model(), noise_photo(), question, answer=answer, **options)


def assert_shows(page, result, word):
    assert page.texts('#answer [aria-pressed="true"]') == [word]
    expected = result.values[0, result.labels[0].index(word)]
    assert_same(torch.tensor(page.evaluate("Array.from(view.values)")), expected.flatten(), 1e-3)


def test_a_click_or_a_key_shows_a_words_map(show):
    result = chatty.with_dependence(ask(), [0, 3, 0.1, 0, -2])
    page = show(bicam.view_answer(result))
    assert page.text("#answer") == result.text
    assert_shows(page, result, "cat")
    page.click("#answer button", text="table")
    assert_shows(page, result, "table")
    assert page.text("#question") == "Why table?"
    assert "\u00f77.4 with the photo" in page.text("#facts")
    page.press("ArrowLeft", "ArrowLeft")
    assert_shows(page, result, "on")
    page.reload()
    page.settle()
    assert_shows(page, result, "on")


@in_one_browser
def test_only_chosen_words_can_be_clicked(show):
    result = chatty.with_dependence(ask(words=["table", "A"]), [0, 3, 0, 0, 1])
    page = show(bicam.view_answer(result), "#class=1&versus=0")
    assert page.texts("#answer button:enabled") == ["A", "table"]
    assert_shows(page, result, "table")
    page.press("ArrowLeft")
    assert_shows(page, result, "A")
    assert page.download()[1].startswith(b"\x89PNG")


@in_one_browser
def test_versus_is_named_and_a_users_text_stays_text(show):
    result = ask(ODD, f"cat {ODD}", words="cat", versus="<b>dog")
    page = show(bicam.view_answer(result), notebook=True)
    assert (page.text("#asked"), page.text("#answer")) == (ODD, f"cat {ODD}")
    assert page.text("#question") == "Why cat, and not <b>dog?"
    assert_shows(page, result, "cat")


@in_one_browser
def test_a_long_answer_fits_a_phone(show):
    result = ask(answer="a cat " * 150 + "dog", words="dog")
    page = show(bicam.view_answer(result), size=(390, 664))
    assert page.box("#answer button:enabled")["bottom"] <= page.box("#answer")["bottom"]
    page.click("#answer button:enabled")
    assert page.sees("#map")
    assert page.sees("#answer button:enabled")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_other_results_are_refused(model):
    with pytest.raises(bicam.BicamError, match="for a classifier, use view"):
        bicam.view_answer(bicam.explain(model, noise_photo()))
    with pytest.raises(bicam.BicamError, match="unsigned"):
        bicam.view_answer(ask(method="tam"))
