import numpy as np
import pytest
import torch
import zoo
from hypothesis import settings
from PIL import Image

from bicam.cli import run

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture
def model():
    return zoo.small_model()


def noise_photo(seed=0, size=(60, 40)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def save_photo(path, seed=0, size=(60, 40)):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise_photo(seed, size).save(path)
    return path


@pytest.fixture
def photo(tmp_path):
    return save_photo(tmp_path / "photo.png")


@pytest.fixture
def folders(tmp_path):
    """Three class folders of four photos, whose sorted order is not the model's."""
    for number in range(12):
        save_photo(
            tmp_path / "data" / ("eel", "Dog", "kitty")[number % 3] / f"{number}.png", number
        )
    return tmp_path / "data"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command line in a scratch folder, by default on the small model."""
    monkeypatch.chdir(tmp_path)

    def call(*words, model="zoo:small_model"):
        status = run([*map(str, words), "-m", str(model)])
        return status, *capsys.readouterr()

    return call
