import copy
import errno
import json
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
import zoo
from bare import BareViT
from conftest import noise_photo, save_photo
from imagecodecs import png_encode
from PIL import Image
from zoo import assert_same

import bicam
from bicam.files import owning
from bicam.images import read_photo
from bicam.images.unread import pickling_unread_files
from bicam.runs import runner
from bicam.runs.cluster import LOCAL, connected, crew_for, own_environment


def paths_in(run):
    return sorted(pd.read_parquet(run)["path"])


def test_rows_open_everywhere_and_turn_back_into_explanations(model, folders, tmp_path):
    (folders / "eel" / "broken.jpg").write_text("no")
    run = bicam.scan(model, folders, tmp_path / "run")
    frame = pd.read_parquet(run.folder)
    assert len(frame) == len(pl.read_parquet(run.folder)) == 13
    assert duckdb.sql(f"select count(error) from '{run.folder}/*.parquet'").fetchall() == [(1,)]
    for _, row in frame[frame.error.isna()].iterrows():
        assert row.true_class == {"eel": 4, "Dog": 3, "kitty": 2}[Path(row.path).parent.name]
        classes = [int(c) for c in dict.fromkeys([row.predicted_class, row.true_class])]
        expected = bicam.explain(model, row.path, classes=classes)
        for result in (run.explanation(row), run.explanation(row.path)):
            assert_same(result.heatmap(0, -1), expected.heatmap(0, -1))
            assert result.labels == expected.labels
    assert "broken.jpg" in run.summary()["failed"][0]


def test_a_second_run_picks_up_new_and_mended_files(model, folders, tmp_path):
    (folders / "eel" / "late.png").touch()
    bicam.scan(model, folders, tmp_path / "run")
    for name in ("late.png", "new.png"):
        save_photo(folders / "eel" / name)
    assert bicam.scan(model, folders, tmp_path / "run").summary()["images"] == 14
    assert paths_in(tmp_path / "run") == sorted(map(str, folders.rglob("*.png")))


def test_corrected_labels_replace_their_rows(model, folders, tmp_path):
    bicam.scan(model, folders, tmp_path / "a")
    (folders / "eel/0.png").rename(folders / "Dog/0.png")
    bicam.scan(model, folders, tmp_path / "a")
    assert paths_in(tmp_path / "a") == sorted(map(str, folders.rglob("*.png")))
    for rows in ("Dog/0.png,eel\nDog/1.png,dog", "Dog/0.png,dog"):
        (folders / "list.csv").write_text(f"path,label\n{rows}")
        run = bicam.scan(model, folders / "list.csv", tmp_path / "b")
    assert list(run.rows("true_label")) == [{"true_label": "dog"}]


def test_one_tensor_that_holds_nan_does_not_stop_the_run(model, tmp_path):
    tensors = torch.randn(3, 3, 32, 48)
    tensors[1, 0, 0, 0] = torch.nan
    summary = bicam.scan(model, tensors, tmp_path / "run").summary()
    assert (summary["images"], len(summary["failed"])) == (2, 1)


def test_one_image_that_gives_nan_does_not_stop_the_run(folders, tmp_path):
    module = zoo.Wrapper(lambda s, x: s.head(s.backbone(x / x.std((1, 2, 3), keepdim=True))))
    Image.new("RGB", (9, 9)).save(folders / "black.png")
    run = bicam.scan(bicam.load(module, preprocess=zoo.PREPROCESS), folders, tmp_path / "run")
    assert (run.summary()["images"], "black.png" in run.summary()["failed"][0]) == (12, True)


@pytest.mark.parametrize(
    "words",
    [
        "scan data -o r --mean-maps data/eel/0.png",
        "scan data -o r --report r/r.html",
        "evaluate data --plot data/eel/0.png",
        "view data/eel/3.png -o data/eel/0.png",
        "detect fit data --photos 1-2 -o data/eel/0.png",
    ],
)
def test_no_command_overwrites_a_photo_or_litters_a_run(words, command, folders):
    before = (folders / "eel/0.png").read_bytes()
    assert command(*words.split())[0] == 1
    assert ((folders / "eel/0.png").read_bytes(), os.listdir()) == (before, ["data"])


def test_a_second_writer_is_refused(model, folders, tmp_path):
    with owning(tmp_path / "run"), pytest.raises(bicam.BicamError, match="another process"):
        bicam.scan(model, folders, tmp_path / "run")


KILLED = """
import os, sys, bicam, zoo, pyarrow.parquet as pq
from bicam.runs import runner
runner.SHARD_ROWS, write, calls = 4, pq.write_table, []
def dying(table, path, **options):
    calls.append(write(table, path, **options))
    if len(calls) == 2:
        os.truncate(path, 100)
        os._exit(9)
pq.write_table = dying
bicam.scan(zoo.small_model(), *sys.argv[1:])
"""


def test_a_run_killed_while_writing_is_finished_with_each_image_once(model, folders, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", KILLED, folders, tmp_path / "run"], cwd=Path(__file__).parent
    )
    assert (done.returncode, len(paths_in(tmp_path / "run"))) == (9, 4)
    bicam.scan(model, folders, tmp_path / "run")
    assert paths_in(tmp_path / "run") == sorted(map(str, folders.rglob("*.png")))
    assert not list((tmp_path / "run").glob("*.partial"))


def test_a_full_disk_loses_only_the_shard_in_progress(model, folders, tmp_path, monkeypatch):
    write = pq.write_table

    def filling(table, path, **options):
        write(table, path, **options)
        if list(path.parent.glob("*.parquet")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(runner, "SHARD_SECONDS", 0)
        patch.setattr(pq, "write_table", filling)
        with pytest.raises(bicam.BicamError, match="No space left"):
            bicam.scan(model, folders, tmp_path / "run")
    assert 0 < len(paths_in(tmp_path / "run")) < 12
    assert bicam.scan(model, folders, tmp_path / "run").summary()["images"] == 12


def test_folders_that_are_no_classes(model, folders, tmp_path):
    save_photo(folders / "2024" / "x.png")
    with pytest.raises(bicam.BicamError, match=r"'2024' names none.*--class-map"):
        bicam.scan(model, folders, tmp_path / "a")
    assert bicam.scan(model, folders, tmp_path / "b", truth=False).summary()["labelled"] == 0
    assert (
        bicam.scan(model, folders, tmp_path / "c", class_map={"2024": "ant"}).summary()["labelled"]
        == 13
    )


def test_the_command_takes_a_csv_and_writes_its_pictures(command, model, folders, tmp_path):
    (folders / "list.csv").write_text(
        "path,label\neel/0.png,ant\nDog/1.png,dog\neel/3.png,ant\nkitty/2.png,\ngone.png,\n"
    )
    status, out, err = command(
        "scan",
        folders / "list.csv",
        "-o",
        "run",
        "--report",
        "r.html",
        "--mean-maps",
        "m.png",
        "--json",
    )
    summary = json.loads(out)
    assert (status, summary["images"], summary["labelled"], "gone.png" in err) == (1, 4, 3, True)
    assert all((tmp_path / name).exists() for name in ("r.html", "m.png"))
    maps = bicam.explain(
        model, [folders / "eel/0.png", folders / "eel/3.png"], target="ant"
    ).values[:, 0]
    assert_same(
        bicam.ScanRun("run").mean_maps()[0][0], (maps / maps.abs().mean((1, 2), True)).mean(0)
    )


def dying_once(marker, driver):
    def hook(*_):
        if os.getpid() != driver:
            (marker.parent / f"worker-{os.getpid()}").touch()
            if not marker.exists():
                marker.touch()
                os._exit(1)

    return hook


def no_dashboard(*_, **__):
    pytest.fail("Ray was about to start its dashboard")


def programs_started():
    """The names of the files on the command lines of this process's descendants."""
    import psutil

    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found |= {os.path.basename(word) for word in process.cmdline()}
    return found


def listening_addresses():
    """Of this process and all that it started."""
    import psutil  # Ray brings it along.

    found = set()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            found |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    return found


@pytest.mark.parametrize(
    ("device", "gpus", "local", "crew"),
    [
        ("cpu", 2, False, (4, 4, 0, "cpu")),
        ("cuda", 2, False, (2, 4, 1, None)),
        ("cuda", 0, False, (4, 4, 0, "cpu")),
        ("mps", 1, True, (1, 4, 1, None)),
        ("mps", 0, True, (1, 4, 0, "mps")),
    ],
)
def test_workers_follow_the_models_device(device, gpus, local, crew):
    assert crew_for(torch.device(device), {"CPU": 16, "GPU": gpus}, local, stated=True) == crew


def test_a_head_node_with_no_gpu_uses_the_clusters():
    assert crew_for(torch.device("cpu"), {"CPU": 16, "GPU": 2}, False, stated=False).gpus == 1


def test_a_local_instance_gets_the_gpu_that_was_chosen(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert own_environment(torch.device("cuda:1"))["CUDA_VISIBLE_DEVICES"] == "6"
    assert "CUDA_VISIBLE_DEVICES" not in own_environment(torch.device("cuda:0"))


def test_ray_gives_the_same_rows_although_a_worker_dies(folders, tmp_path, monkeypatch):
    import ray  # The user's own import comes first.

    net = zoo.lively(BareViT(24, len(zoo.NAMES)))
    model = bicam.load(net, preprocess=zoo.PREPROCESS, labels=zoo.NAMES)
    # This is how Ray looks for the LAN's address.
    monkeypatch.setattr("ray._private.services.node_ip_address_from_perspective", pytest.fail)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    (folders / "eel" / "broken.jpg").touch()
    model.module.register_forward_pre_hook(dying_once(tmp_path / "died", os.getpid()))
    # Below Ray's own call, so that a dashboard which bicam no longer stops still does not start.
    monkeypatch.setattr("ray._private.services.start_api_server", no_dashboard)
    deep_file = deep_png(tmp_path / "deep.png", 0)
    # Ray is told of a GPU, which a model on the CPU must leave alone.
    with connected(LOCAL, num_cpus=2, num_gpus=1):
        assert programs_started() & {"raylet", "dashboard.py"} == {"raylet"}
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        runs = [
            bicam.scan(model, folders, tmp_path / str(where), ray=where) for where in (None, LOCAL)
        ]
        tables = [bicam.evaluate(model, folders, steps=2, ray=where) for where in (None, LOCAL)]
        unread = bicam.scan(deep(model), [Image.open(deep_file)], tmp_path / "deep", ray=LOCAL)
        assert_same(next(unread.rows())["map"], bicam.explain(deep(model), deep_file).values[0, 0])
        assert listening_addresses() in ({"127.0.0.1"}, {"127.0.0.1", "::ffff:127.0.0.1"})
    assert bicam.scan(model, folders, runs[1].folder).reused == 12
    here, there = (pd.read_parquet(run.folder).sort_values("path") for run in runs)
    assert here[["path", "true_label", "error"]].to_csv(index=False) == there[
        ["path", "true_label", "error"]
    ].to_csv(index=False)
    assert_same(
        *(np.stack([np.stack(m) for m in frame["map"].dropna()]) for frame in (here, there))
    )
    assert_same(*([record["mean"] for record in table.records] for table in tables))
    assert (tmp_path / "died").exists()
    assert len(list(tmp_path.glob("worker-*"))) >= 3


def deep_png(path, seed):
    """12 bits in a 16-bit colour file, of which Pillow keeps the upper 8."""
    path.write_bytes(png_encode(np.asarray(noise_photo(seed)).astype(np.uint16) * 16))
    return path


def deep(model):
    return bicam.load(model, preprocess=bicam.Preprocess.convert(zoo.PREPROCESS, (0, 4095)))


def test_an_unread_pil_image_keeps_its_16_bits(model, tmp_path):
    model, paths = deep(model), [deep_png(tmp_path / f"{seed}.png", seed) for seed in range(2)]
    for reused in (0, 2):
        run = bicam.scan(model, [*map(Image.open, paths)], tmp_path / "run")
        assert run.reused == reused
        assert_same([row["map"] for row in run.rows()], bicam.explain(model, paths).values[:, 0])
    deep_png(paths[0], 9)
    assert bicam.scan(model, [*map(Image.open, paths)], tmp_path / "run").reused == 1


def test_an_unread_pil_image_keeps_its_16_bits_on_the_way_to_a_worker(tmp_path):
    path = deep_png(tmp_path / "deep.png", 0)
    images = [Image.open(path), Image.open(save_photo(tmp_path / "edited.png"))]
    images[1].paste("red", (0, 0, 9, 9))
    with pickling_unread_files():
        sent = pickle.loads(pickle.dumps(copy.deepcopy(images)))
    for image in (images[0], sent[0]):
        assert np.array_equal(read_photo(image, (0, 4095)), read_photo(path, (0, 4095)))
    assert np.array_equal(sent[1], images[1])
