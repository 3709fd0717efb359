"""A repeated command gives what a fresh one would, and computes only what changed."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zoo
from conftest import noise_photo, save_photo
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from layouts import make_imagenet, make_voc
from PIL import Image
from zoo import assert_same

import bicam
from bicam.adversarial import benchmark
from bicam.methods import METHODS
from bicam.models.identity import identify, same_model
from bicam.runs import digests, reuse, runner, shards


@pytest.fixture(autouse=True)
def small_shards(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "SHARD_ROWS", 4)
    monkeypatch.setattr(shards, "ROWS_IN_MEMORY", 5)


@pytest.fixture
def settled(monkeypatch):
    """Files count as old at once, so that their stamps are trusted."""
    monkeypatch.setattr(digests, "TICK_NS", 0)


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def assert_as_fresh(run, model, source, **options):
    shutil.rmtree("fresh", ignore_errors=True)
    fresh = bicam.scan(model, source, "fresh", **options)
    assert run.summary() == fresh.summary()
    exact = "path", "true_label", "content", "digest"
    assert list(run.rows(*exact)) == list(fresh.rows(*exact))
    assert_same(*([row["map"] for row in each.rows("map")] for each in (run, fresh)))
    assert len(pd.read_parquet(run.folder)) == len(pd.read_parquet("fresh"))


NAMES = st.sampled_from([f"{folder}/{n}.png" for folder in ("eel", "dog") for n in range(4)])
FOLDER = st.dictionaries(NAMES, st.integers(0, 4), min_size=1)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(before=FOLDER, after=FOLDER)
def test_a_scan_follows_any_change_of_the_files(before, after, model):
    shutil.rmtree("run", ignore_errors=True)
    for state in (before, after):
        shutil.rmtree("data", ignore_errors=True)
        for name, seed in state.items():
            save_photo(Path("data", name), seed)
        run = bicam.scan(model, "data", "run")
    known = {(name[:3], seed) for name, seed in before.items()}
    assert run.reused == sum((name[:3], seed) in known for name, seed in after.items())
    assert_as_fresh(run, model, "data")


def test_unchanged_files_are_not_read_and_nothing_is_written(model, folders, settled, monkeypatch):
    bicam.scan(model, folders, "run")
    folders = folders.rename("moved")
    assert bicam.scan(model, folders, "run").reused == 12
    monkeypatch.setattr(reuse, "content_of", pytest.fail)
    monkeypatch.setattr(pq, "write_table", pytest.fail)
    run = bicam.scan(model, folders, "run")
    assert (run.reused, run.settings["source"]) == (12, str(folders.absolute()))


def test_an_edit_that_keeps_size_and_mtime_is_seen(model, folders, settled):
    before = save_photo(path := folders / "eel/a.bmp", 1).stat()
    bicam.scan(model, folders, "run")
    os.utime(save_photo(path, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    assert bicam.scan(model, folders, "run").reused == 12


def test_a_file_that_just_changed_has_no_stamp(photo, monkeypatch):
    os.utime(photo, (0, 0))
    changed = photo.stat().st_ctime_ns
    for seconds, stamped in ((1, False), (3, True)):
        monkeypatch.setattr(digests.time, "time_ns", lambda s=seconds: changed + s * 10**9)
        assert bool(digests.stat_digest([photo])) == stamped


def test_a_file_that_changes_while_it_is_read_gets_no_row(model, folders, monkeypatch):
    from bicam.scanning.job import Scanning

    def read(self, item, real=Scanning.read):
        if (path := self.entries[item.number].image).name == "0.png":
            save_photo(path, 99)
        return real(self, item)

    monkeypatch.setattr(Scanning, "read", read)
    (error,) = bicam.scan(model, folders, "run").summary()["failed"]
    assert "0.png changed while" in error


def flipped(model):
    """The same weights behind another forward."""
    model.module.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    return model


@pytest.mark.parametrize("change", ["weights", "forward", "size", "setting", "version", "labels"])
def test_another_model_or_method_is_redone(change, model, folders, monkeypatch):
    bicam.scan(model, folders, "run")
    assert bicam.scan(zoo.small_model(), folders, "run", method="bicam+:rivals=0.7").reused == 12
    method = "bicam+:rivals=0" if change == "setting" else "bicam+"
    if change == "version":
        monkeypatch.setitem(vars(METHODS["bicam+"]), "version", 99)
    other = {
        "weights": lambda: zoo.small_model(seed=1),
        "forward": lambda: flipped(model),
        "size": lambda: bicam.load(model, preprocess=bicam.Preprocess((32, 48))),
        "labels": lambda: bicam.load(model, labels=["renamed", *zoo.NAMES[1:]]),
    }.get(change, lambda: model)()
    run = bicam.scan(other, folders, "run", method=method)
    assert run.reused == 0
    assert_as_fresh(run, other, folders, method=method)


def test_rounding_and_new_preprocessing_fields_make_no_other_model(model, folders):
    stored = identify(model).fields
    del stored["preprocess"]["floor_crop"]
    assert same_model(stored, identify(model).fields)
    bicam.scan(model, folders, "run")
    for factor, reused in ((1 + 1e-5, 12), (1.01, 0)):
        with model.module.register_forward_hook(lambda _, __, logits, f=factor: logits * f):
            assert bicam.scan(model, folders, "run").reused == reused


def test_a_detector_refuses_another_forward(model):
    photos = [noise_photo(seed) for seed in range(20)]
    bicam.Detector.fit(model, photos, false_alarm_rate=0.1).save("d.safetensors")
    bicam.Detector.load("d.safetensors", model).save("again.safetensors")
    with pytest.raises(bicam.BicamError, match="same weights but gives other outputs"):
        bicam.Detector.load("again.safetensors", flipped(model))


def test_a_bad_source_or_model_leaves_the_run_as_it_was(model, folders):
    bicam.scan(model, folders, "run")
    before = files_of("run")
    os.mkdir("empty")
    Path("unmounted.csv").write_text("path\n/nowhere/a.png\n")
    Path("headless.csv").write_text("a.png\n")
    broken = zoo.small_model()
    broken.module.head.bias.data[0] = torch.nan
    sources = "missing", "empty", "unmounted.csv", "headless.csv"
    for which, source in [(broken, folders), *((model, source) for source in sources)]:
        with pytest.raises(bicam.BicamError):
            bicam.scan(which, source, "run")
        assert files_of("run") == before
    with pytest.raises(bicam.BicamError, match="no weights for tscam"):
        bicam.scan(model, folders, "run", method="tscam")
    with pytest.raises(bicam.BicamError, match="input of shape"):
        bicam.scan(bicam.load(model, preprocess=bicam.Preprocess((33, 9))), folders, "run")
    assert files_of("run") == before


@pytest.mark.parametrize("name", ["part-000000.parquet", "sales.parquet", None])
def test_a_folder_of_other_data_is_refused(name, model, folders):
    if name:
        os.mkdir("run")
        pq.write_table(pa.table({"path": ["mine"]}), Path("run", name))
    else:
        bicam.evaluate(model, folders, limit=1, steps=2, output="run")
    before = files_of("run") | {".lock": b""}
    with pytest.raises(bicam.BicamError, match=r"not a (saved )?run|another kind of run"):
        bicam.scan(model, folders, "run")
    assert files_of("run") == before


def test_strays_change_nothing_and_the_documented_lines_read_past_them(model, folders):
    bicam.scan(model, folders, "run")
    for name in ("._part-000000.parquet", ".DS_Store", "notes.txt", ".notes.partial"):
        Path("run", name).write_bytes(bytes(4096))
    for name in ("part-000000 (1).parquet", "part-000000 copy.parquet", "mine.parquet"):
        shutil.copy("run/part-000000.parquet", Path("run", name))
    before = files_of("run")
    assert bicam.scan(model, folders, "run").summary()["images"] == 12
    assert files_of("run") == before
    page = (Path(__file__).parent.parent / "docs/scan.md").read_text()
    (lines,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "duckdb" in code)
    exec(lines, names := {})
    assert [len(names[name]) for name in ("in_pandas", "in_polars", "in_duckdb")] == [12] * 3


def test_a_shard_copied_to_a_shards_name_doubles_no_row(model, folders):
    bicam.scan(model, folders, "run")
    shutil.copy("run/part-000000.parquet", "run/part-000009.parquet")
    assert bicam.ScanRun("run").summary()["images"] == 12
    assert_as_fresh(bicam.scan(model, folders, "run"), model, folders)


def test_any_damage_is_found_and_redone(model, folders):
    bicam.scan(model, folders, "run")
    whole = (path := Path("run/part-000001.parquet")).read_bytes()
    marker = whole.rindex(b"bicam-crc32:")
    places = [*range(0, len(whole), 97), *range(marker - 12, marker + 22)]
    flips = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in (*flips, b"", whole[:-1], whole[:500]):
        path.write_bytes(damaged)
        with pytest.raises(shards.DamagedError):
            shards.open_shard(path)
    path.write_bytes(flips[30])
    with pytest.raises(bicam.BicamError, match=r"part-000001\.parquet is damaged"):
        bicam.ScanRun("run").summary()
    run = bicam.scan(model, folders, "run")
    assert run.reused == 8
    assert_as_fresh(run, model, folders)


def test_no_old_map_is_drawn_over_an_edited_photo(model, folders):
    run = bicam.scan(model, folders, "run")
    path = next(row["path"] for row in run.rows() if not row["correct"])
    assert run.explanation(path).photos[0].std() > 10
    save_photo(Path(path), 99)
    assert run.explanation(path).photos[0].std() == 0
    with pytest.raises(bicam.BicamError, match="edited after the scan"):
        run.report(model)


def means(result):
    return [record["mean"] for record in result.records]


def test_an_evaluation_follows_moves_renames_and_edits(model, folders):
    def evaluate(source, **options):
        options |= {"metrics": "faithfulness", "steps": 2}
        return bicam.evaluate(model, source, output=lambda name: name, **options)

    evaluate(folders)
    assert evaluate(folders, limit=2, methods="bicam").reused == 4
    folders = folders.rename("moved")
    assert evaluate(folders).reused == 36
    save_photo(folders / "eel/0.png", 99)
    (folders / "Dog/1.png").rename(folders / "Dog/renamed.png")
    result = evaluate(folders)
    assert (result.reused, result.total) == (36 - 3 - 1, 36)  # A name seeds the random control.
    assert_same(
        means(result), means(bicam.evaluate(model, folders, metrics="faithfulness", steps=2))
    )


def correct_boxes(root):
    table = root / "LOC_val_solution.csv"
    table.write_text(re.sub(r"(n\d{8}) \d+ \d+", r"\1 0 0", table.read_text()))


def correct_masks(root):
    for path in root.rglob("SegmentationClass/*.png"):
        Image.open(path).rotate(180).save(path)


def make_coco(root, side=20):
    save_photo(root / "val2017/a.jpg")
    shapes = {1: [0, 0, side, 0, 0, side], 2: [59, 39, 30, 39, 59, 10]}
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {"id": c, "image_id": 1, "category_id": c, "segmentation": [shape]}
            for c, shape in shapes.items()
        ],
    }
    (root / "annotations").mkdir(exist_ok=True)
    (root / "annotations/instances_val2017.json").write_text(json.dumps(content))
    return root


def correct_polygons(root):
    make_coco(root, side=30)


@pytest.mark.parametrize(
    ("make", "correct"),
    [(make_imagenet, correct_boxes), (make_voc, correct_masks), (make_coco, correct_polygons)],
)
def test_an_evaluation_follows_the_annotations(make, correct, model, tmp_path):
    from bicam.datasets import open_dataset

    root = make(tmp_path / "data")
    class_map = dict.fromkeys(open_dataset(root).names, 0)
    model.module.head.bias.data[0] += 100

    def evaluate(output):
        return bicam.evaluate(
            model, root, metrics="localization", class_map=class_map, output=output
        )

    before = evaluate("run")
    assert evaluate("run").reused == before.total
    correct(root)
    assert means(evaluate("run")) == pytest.approx(means(evaluate(None)))
    assert means(evaluate("run")) != pytest.approx(means(before))


def test_a_benchmark_follows_the_files(model):
    model.module.head.bias.data[4] += 2
    for seed in range(4):
        save_photo(Path(f"data/eel/{seed}.png"), seed)

    def changes(source, output):
        result = benchmark(model, source, output, attacks=["pgd:32"])
        return result, [row["mean"] for row in result.tables[[*result.tables][1]]]

    total = changes("data", "run")[0].total
    os.rename("data", "moved")
    assert changes("moved", "run")[0].reused == total
    save_photo(Path("moved/eel/0.png"), 99)
    os.rename("moved/eel/1.png", "moved/eel/renamed.png")
    result, found = changes("moved", "run")
    assert 0 < result.reused < result.total
    assert_same(found, changes("moved", "fresh")[1], 1e-3)


def stop_at_the_third_epoch(done, total, stage):
    if stage == "head" and done == 3:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "change", ["move", "photo", "held out", "label", "forward", "precision", "damage"]
)
def test_a_checkpoint_is_used_only_for_what_it_was_made_from(change, model, folders):
    with pytest.raises(KeyboardInterrupt):
        bicam.train("head", model, folders, "out", epochs=4, progress=stop_at_the_third_epoch)
    if change == "move":
        folders = folders.rename("moved")
    elif change in ("photo", "held out"):
        save_photo(folders / ("Dog/1.png" if change == "photo" else "Dog/4.png"), 99)
    elif change == "label":
        (folders / "Dog/7.png").rename(folders / "eel/-7.png")
    elif change == "forward":
        flipped(model)
    elif change == "damage":
        path = Path("out/checkpoint-head.pt")
        weight = torch.load(path)["weights"]["0.weight"].numpy().tobytes()
        path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    options = {"epochs": 4, "mixed_precision": change == "precision"}
    report = bicam.train("head", model, folders, "out", **options)
    assert report["reused_epochs"] == ({"head": 2} if change == "move" else {})
    bicam.train("head", model, folders, "fresh", **options)
    assert_same(*(bicam.load(name).module.head.weight for name in ("out", "fresh")))


@pytest.mark.parametrize("name", ["checkpoint-10.pt", "checkpoint-model.pt"])
def test_another_programs_checkpoints_are_left_alone(name, model, folders):
    os.mkdir("out")
    torch.save({"weights": torch.ones(1)}, Path("out", name))
    with pytest.raises(bicam.BicamError, match=r"not empty|not bicam's"):
        bicam.train("head", model, folders, "out")
    assert os.listdir("out") == [name]


@pytest.mark.parametrize(
    ("words", "reused"),
    [
        ("scan data -o data/run", "reused 12 of 12 rows"),
        ("evaluate data --steps 2 --limit 2", "reused 12 of 12 rows"),
        ("train head --data data --epochs 1 -o out", "reused 0 epochs"),
    ],
)
def test_the_commands_say_what_they_reused_and_skipped(words, reused, command, folders):
    (folders / "eel/notes.txt").touch()
    (folders / "eel/more").symlink_to("nowhere")
    command(*words.split())
    shutil.rmtree("out", ignore_errors=True)
    status, out, _ = command(*words.split())
    assert status == 0
    assert all(text in out for text in (reused, "skipped 2 files", "notes.txt", "eel/more"))
    shutil.rmtree("out", ignore_errors=True)
    (folders / "Dog/0-link.png").symlink_to("nowhere")
    status, _, err = command(*words.split())
    assert (status, "0-link.png" in err) == (1, True)


def test_a_setting_is_the_same_however_its_number_is_written(model, folders):
    for method in ("bicam", "bicam+"):
        bicam.scan(model, folders, "run", method=f"{method}:temperature=2")
        assert bicam.scan(model, folders, "run", method=f"{method}:temperature=2.0").reused == 12


def test_numpys_numbers_are_pythons(model, folders):
    bicam.scan(model, folders, "run", class_map={"eel": 0})
    run = bicam.scan(model, folders, "run", class_map={"eel": np.int64(0)}, batch_size=np.int64(2))
    assert run.reused == 12
    for two in (2, np.int64(2)):
        result = bicam.evaluate(model, folders, limit=two, steps=two, output="scores")
    assert result.reused == result.total
    photo = folders / "eel/0.png"
    maps = bicam.explain(model, photo)
    checks = [bicam.check(model, photo, maps, share=share) for share in (0.25, np.float32(0.25))]
    assert_same(*(check.without_red for check in checks))


def test_a_training_with_numpys_numbers_resumes(model, folders):
    options = {"epochs": np.int64(4), "batch_size": np.int32(16), "seed": np.int64(1)}
    options["learning_rate"] = np.float32(0.01)
    with pytest.raises(KeyboardInterrupt):
        bicam.train("head", model, folders, "out", progress=stop_at_the_third_epoch, **options)
    assert bicam.train("head", model, folders, "out", **options)["reused_epochs"] == {"head": 2}
