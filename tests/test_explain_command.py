import json
import os
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
import zoo
from conftest import save_photo
from PIL import Image
from zoo import assert_same

import bicam
from bicam.cli import run


def test_the_sample_is_explained_on_the_fast_path(command, tmp_path):
    status, out, _ = command("explain")
    assert status == 0
    assert all(
        text in out
        for text in ("single-label", "resize 32x48", "fast path", "wrote sample-bicam.png")
    )
    assert Image.open(tmp_path / "sample-bicam.png").width > 600


def test_json_holds_the_functions_maps(command, model, photo):
    _, out, _ = command(
        "explain",
        photo,
        "-c",
        "kitty",
        "--versus",
        "4",
        "--method",
        "bicam:layers=1",
        "--method",
        "agcam",
        "--json",
    )
    first, second = json.loads(out)["images"][0]["maps"]
    expected = bicam.explain(model, photo, target=2, versus=4, method="bicam", layers=1)
    assert_same(first["values"], expected.values[0, 0])
    assert (second["method"], second["pnr"]) == ("agcam", None)


def test_flags_set_the_preprocessing_and_task(command, photo):
    command(
        "explain",
        photo,
        "--size",
        "40x60",
        "--crop",
        "32x48",
        "--mean",
        "0,0,0",
        "--task",
        "multi-label",
        "-o",
        "e.safetensors",
    )
    saved = bicam.Explanation.load("e.safetensors")
    assert (saved.task, saved.geometry[0].view) == ("multi-label", (4, 6, 32, 48))


def test_outputs_overwrite_neither_each_other_nor_inputs(command, tmp_path):
    inputs = [save_photo(tmp_path / name) for name in ("a/x.png", "b/x.png", "x-bicam.png")]
    before = inputs[2].read_bytes()
    _, out, _ = command("explain", *inputs, "--json")
    assert len({image["output"] for image in json.loads(out)["images"]}) == 3
    assert command("explain", *inputs, "-o", "x-bicam.png")[0] == 1
    assert inputs[2].read_bytes() == before


def test_a_folder_run_goes_on_past_a_broken_file(command, tmp_path):
    save_photo(tmp_path / "in" / "good.png")
    (tmp_path / "in" / "bad\x1b[2J.jpg").touch()
    status, _, err = command("explain", "in", "-o", "out")
    assert (status, os.listdir("out")) == (1, ["good-bicam.png"])
    assert "[2J.jpg: it is empty" in err
    assert "\x1b" not in err


@pytest.mark.parametrize(
    ("words", "model", "message"),
    [
        (["-c", "zebra"], "zoo:small_model", "unknown class"),
        (["missing.png"], "zoo:small_model", "missing.png"),
        (["-o", "photo.png/x.png"], "zoo:small_model", "cannot write"),
        (["-o", "x.doc"], "zoo:small_model", "extension"),
        (["--top", "x"], "zoo:small_model", "--top"),
        (["--size", "big"], "zoo:small_model", "--size"),
        ([], "vit_nonesuch", "unknown model"),
        ([], "zoo:nonesuch", "nonesuch"),
        ([], "./nowhere", "no model folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_file(words, model, message, command, photo):
    status, _, err = command("explain", *words, model=model)
    assert status == (2 if "--top" in words else 1)
    assert message in err
    assert err.count("\n") == 1
    assert os.listdir() == ["photo.png"]


def test_no_network_gets_one_line(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        done = subprocess.run(
            [sys.executable, "-m", "bicam", "explain"],
            env=os.environ | hub,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "cannot be reached" in done.stderr


@pytest.mark.parametrize(
    "words", [["explain", "--nonesuch"], ["nonesuch"], ["compare"], ["detect", "fit", "photo.png"]]
)
def test_a_wrong_command_line_exits_with_2(words, capsys):
    assert run(words) == 2
    assert capsys.readouterr().err.endswith("(see --help)\n")


@pytest.mark.parametrize(
    ("words", "shown"),
    [(["explain", "-h"], "--versus"), (["--version"], f"bicam {version('bicam-vit')}\n")],
)
def test_help_and_the_version_do_not_import_torch(words, shown):
    code = f"import sys, bicam.cli as c; assert c.run({words}) == 0 and 'torch' not in sys.modules"
    assert shown in subprocess.check_output([sys.executable, "-c", code], text=True)


def doubting():
    model = zoo.small_model()
    model.module.head.weight.data *= 0
    model.module.head.bias.data[:] = -9
    return bicam.load(model, task="multi-label")


def test_a_small_probability_keeps_its_digits(command, photo):
    assert " 0.012%  " in command("explain", photo, model="test_explain_command:doubting")[1]
