"""The documentation's Python examples run as written, on a tiny stand-in for the named models."""

import re
from pathlib import Path

import chatty
import pytest
import timm
import zoo
from conftest import save_photo
from test_prompts import saved

import bicam
from bicam.methods import METHODS
from bicam.tracing import Pooling

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["photo.jpg", "other.jpg", "photos/a.jpg", "photos/b.jpg"]):
        save_photo(tmp_path / name, seed)
    for seed in range(40):
        save_photo(tmp_path / f"clean/{seed}.png", seed)
        save_photo(
            tmp_path / "dataset" / ("train", "val")[seed % 2] / f"c{seed % 5}/{seed}.png", seed
        )
    load, create, small = bicam.load, timm.create_model, zoo.small_model()
    small = load(small, labels=["espresso", "cup", *zoo.NAMES[2:]])
    tiny = {"embed_dim": 24, "depth": 2, "num_heads": 2, "pretrained": False}

    def load_stand_in(model, **options):
        if isinstance(model, str) and "SmolVLM" in model:
            return chatty.model()
        if isinstance(model, str) and "prompts" in options:
            saved("Siglip", tmp_path / "siglip")
            model = tmp_path / "siglip"
        return load(small if isinstance(model, str) else model, **options)

    monkeypatch.setattr(bicam, "load", load_stand_in)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path / "cache")
    monkeypatch.setattr(timm, "create_model", lambda name, **kw: create(name, **kw | tiny))
    names = {}
    for example in examples(page):
        exec(example, names)
    if method := names.get("METHOD"):
        monkeypatch.setitem(METHODS, method.name, method)
        assert bicam.explain(small, "photo.jpg", method=method.name).values.abs().max() > 0


def test_the_table_of_methods_is_what_they_declare():
    text = (ROOT / "docs/models.md").read_text()
    for method in METHODS.values():
        cells = "".join(" yes |" if pooling in method.poolings else " |" for pooling in Pooling)
        assert method.network or f"| `{method.name}` |{cells}\n" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
