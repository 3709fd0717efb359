"""Batch sizes, running out of memory, and what the commands leave out."""

import json

import pytest
import safetensors.torch
import scored
import torch
import zoo
from conftest import noise_photo, save_photo
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import PatchEmbed
from zoo import assert_same

import bicam
from bicam.batching import in_batches

FULL = "MPS backend out of memory (MPS allocated: 17.9 GB, max allowed: 18.1 GB)."


@pytest.fixture
def memory(monkeypatch):
    """Notes each pass's batch size, and fails above a limit as Apple's GPU does."""
    forward = PatchEmbed.forward

    def limited(self, pixels):
        limited.sizes.append(len(pixels))
        if len(pixels) > limited.limit:
            raise RuntimeError(FULL)
        return forward(self, pixels)

    limited.sizes, limited.limit = [], 1000
    monkeypatch.setattr(PatchEmbed, "forward", limited)
    return limited


@given(st.integers(0, 40), st.integers(1, 12), st.integers(1, 12))
def test_halving_loses_nothing_and_keeps_the_order(count, size, limit):
    def work(batch):
        if len(batch) > limit:
            raise RuntimeError(FULL)
        return batch

    batches = list(in_batches(work, range(count), lambda _: size))
    assert [item for batch in batches for item in batch] == list(range(count))


def printed(out, _):
    """Every float of a command's JSON."""
    found = []
    json.loads(out, parse_float=lambda text: found.append(float(text)))
    return found


def tensors_in(name):
    def read(_, folder):
        stored = safetensors.torch.load_file(folder / name)
        return torch.cat([stored[key].flatten().float() for key in sorted(stored)])

    return read


def on_the_page(_, folder):
    page = bicam.viewer.Report((folder / "r.html").read_text())
    return [photo["chances"].tolist() for photo in scored.photos_of(page)]


def attacked(_, folder):
    return [float(path.stat().st_size) for path in sorted(folder.glob("*pgd.png"))]


COMMANDS = {
    "explain {} -o x.safetensors --json": printed,
    "view {} -o r.html": on_the_page,
    "scan {} -o run": lambda _, f: [row["map"] for row in bicam.ScanRun(f / "run").rows()],
    "evaluate {} --steps 2 --limit 4 --json": printed,
    "attack {}/eel --steps 2 --budget 60": attacked,
    "detect fit {0} {0} -o d --false-alarm-rate 0.2 --seed 0": tensors_in("d"),
    "detect score {} -d ../d.safetensors --json": printed,
    "detect benchmark {} -o run --attack pgd --json": printed,
    "train head --data {} -o m --finetune --epochs 1": tensors_in("m/model.safetensors"),
}


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.partition(" {")[0])
def test_a_command_halves_its_batch_and_gives_the_same(
    line, command, folders, memory, monkeypatch, tmp_path
):
    if "score" in line:
        bicam.Detector.fit(zoo.small_model(), [folders] * 2, false_alarm_rate=0.2).save(
            "d.safetensors"
        )
    monkeypatch.setattr("bicam.drawing.save_figure", lambda *_: None)  # Drawing is slow.
    found = []
    for memory.limit in (1000, 1):
        (folder := tmp_path / str(memory.limit)).mkdir()
        monkeypatch.chdir(folder)
        memory.sizes.clear()
        _, out, err = command(*line.format(folders).split(), "--batch-size", 3)
        assert "memory" not in err
        assert max(memory.sizes) == 3 or memory.limit == 1
        found.append(COMMANDS[line](out, folder))
    assert_same(*found, 1e-2 if "att" in line or "detect" in line else 1e-3)


def test_one_image_that_does_not_fit_is_a_message(command, photo, memory):
    memory.limit = 0
    status, _, err = command("explain", photo)
    assert (status, "out of memory" in err, "--dtype" in err) == (1, True, True)


def test_faithfulness_halves_its_batch(model, memory):
    photos = [noise_photo(seed) for seed in range(5)]
    result = bicam.explain(model, photos, top=2)
    wanted = bicam.faithfulness(model, photos, result, steps=3)
    memory.limit = 3
    assert_same(
        bicam.faithfulness(model, photos, result, steps=3).lif["logit"], wanted.lif["logit"]
    )


def test_an_offloaded_model_is_refused_with_the_reason(model, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    places = {"": "cpu"}
    accelerate.dispatch_model(model.module, places | {"blocks": "disk"}, offload_dir=tmp_path)
    with pytest.raises(bicam.BicamError, match="device_map offloads"):
        bicam.load(model.module)
    with pytest.raises(bicam.BicamError, match="device_map offloads"):
        bicam.explain(model, noise_photo())


@pytest.mark.parametrize(
    "line",
    [
        "explain data -o x.safetensors",
        "view data",
        "attack data --steps 1 --budget 1",
        "detect fit data clean -o d.safetensors --false-alarm-rate 0.2",
        "detect score data -d d.safetensors",
    ],
    ids=lambda line: line.partition(" data")[0],
)
def test_skipped_files_are_counted_and_named(line, command, model, tmp_path):
    save_photo(tmp_path / "data/a.png")
    (tmp_path / "data/notes.txt").write_text("no")
    (tmp_path / "data/link").symlink_to("nowhere")
    if "detect" in line:
        clean = [save_photo(tmp_path / f"clean/{seed}.png", seed) for seed in range(20)]
        bicam.Detector.fit(model, clean, false_alarm_rate=0.2).save("d.safetensors")
    out = command(*line.split())[1]
    assert all(text in out for text in ("skipped 2 files", "notes.txt", "link"))
