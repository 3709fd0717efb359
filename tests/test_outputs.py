import io
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import save_photo
from matplotlib.figure import Figure

import bicam
from bicam.drawing import save_figure
from bicam.drawing.figures import FORMATS
from bicam.files import check_output, load_tensors, save_records, save_tensors
from bicam.files.kinds import kind_of
from bicam.viewer import Report

V1 = Path(__file__).parent / "stored" / "v1"
SCORES = [{"image": "a.png", "score": 1.5, "flagged": True}]


def assert_kept(path, write):
    before = path.read_bytes()
    with pytest.raises(bicam.BicamError, match="remove it or choose another name"):
        write(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kind", FORMATS)
def test_a_figure_replaces_only_nothing_or_a_figure(kind, tmp_path):
    (path := tmp_path / f"x.{kind}").touch()
    save_figure(Figure((1, 1)), path)
    before = path.read_bytes()
    save_figure(Figure((2, 1)), path)
    assert path.read_bytes() != before
    with pytest.raises(bicam.BicamError, match="one of the inputs"):
        check_output(path, [path])
    Figure((1, 1)).savefig(path)
    assert_kept(path, lambda path: save_figure(Figure(), path))


@pytest.mark.parametrize("name", ["why.png", "why.JPG", "why.svg"])
def test_a_command_replaces_what_savefig_wrote_of_a_plot(name, command, model, photo, tmp_path):
    bicam.explain(model, photo, top=2).plot().savefig(tmp_path / name, dpi=20)
    before = (tmp_path / name).read_bytes()
    assert command("explain", photo, "-o", name)[0] == 0
    assert (tmp_path / name).read_bytes() != before


def test_a_document_that_includes_a_figure_is_no_figure(tmp_path):
    for kind in ("pdf", "svg"):
        save_figure(Figure((1, 1)), path := tmp_path / f"x.{kind}")
        Figure((1, 1)).savefig(around := io.BytesIO(), format=kind)
        own = path.read_bytes()
        path.write_bytes(own + around.getvalue() if kind == "pdf" else b"<svg>" + own + b"</svg>")
        assert_kept(path, check_output)


def test_tensors_replace_only_their_own_kind(model, photo, tmp_path):
    result, path = bicam.explain(model, photo), tmp_path / "x.safetensors"
    for other in (V1 / "model/model.safetensors", V1 / "detector.safetensors", photo):
        assert_kept(shutil.copy(other, path), result.save)
    result.save(shutil.copy(V1 / "explanation.safetensors", path))
    assert torch.equal(bicam.Explanation.load(path).values, result.values)


def test_tensors_are_written_from_where_they_lie(tmp_path, monkeypatch):
    values, write, given = torch.rand(4, 3), safetensors.torch.save_file, {}
    monkeypatch.setattr(
        safetensors.torch, "save_file", lambda own, *rest: (given.update(own), write(own, *rest))
    )
    tensors = {"values": values, "again": values, "turned": values.T}
    save_tensors(path := tmp_path / "x", "test", 1, tensors, {})
    assert given["values"].data_ptr() == values.data_ptr()
    assert all(torch.equal(v, tensors[k]) for k, v in load_tensors(path, "test", 1)[0].items())
    (tmp_path / "usual").touch()
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_report_replaces_only_a_report(model, photo, tmp_path):
    report = bicam.view(model, photo, path := tmp_path / "r.html")
    generator = '<meta name="generator" content="bicam report">\n'
    assert generator in report.html
    Report(report.html.replace(generator, "")).save(path)  # As version 0.1 wrote it.
    report.save(path)
    path.write_text(f"<!doctype html><body>{report.html}")
    assert_kept(path, report.save)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "path,label\na.png,cat\n"),
        ("t.csv", "image,score,flagged,note\na.png,1.5,True,mine\n"),
        ("t.csv", "\nnotes"),
        ("t.json", '[\n {\n  "image": "a.png"\n }\n]'),
        ("t.json", '{"format": "bicam-model"}'),
    ],
)
def test_a_table_replaces_only_a_table_with_bicams_columns(name, text, tmp_path):
    for records in ([], SCORES, SCORES):
        save_records(path := tmp_path / name, records)
    path.write_text(text)
    assert_kept(path, lambda path: save_records(path, SCORES))


def test_every_commands_table_is_known_by_its_columns(command, model, folders, tmp_path):
    bicam.Detector.fit(model, [folders] * 2, false_alarm_rate=0.5).save(tmp_path / "d")
    for number, words in enumerate(
        [
            ("evaluate", folders, "--limit", 2, "--steps", 2),
            ("detect", "score", folders / "eel", "-d", "d"),
            ("detect", "benchmark", folders, "-d", "d", "-o", "b", "--attack", "pgd:64"),
        ]
    ):
        command(*words, "--table", f"{number}.csv")
        assert kind_of(tmp_path / f"{number}.csv") == "table"


def test_a_command_refuses_before_it_loads_the_model(command, photo, tmp_path):
    os.symlink(other := save_photo(tmp_path / "other.jpg"), "link.jpg")
    for output in (other, "link.jpg"):
        status, _, err = command("explain", photo, "-o", output, model="zoo:missing")
        assert (status != 0, "no figure that bicam wrote" in err) == (True, True)


def test_an_attacked_photo_replaces_only_another_and_never_its_source(model, photo, tmp_path):
    (attacked,) = bicam.attack(model, photo, steps=1)
    assert_kept(save_photo(tmp_path / "other.png"), attacked.save)
    for _ in range(2):
        attacked.save(path := tmp_path / "attacked.png")
    assert_kept(path, lambda path: save_figure(Figure(), path))
    with pytest.raises(bicam.BicamError, match="one of the inputs"):
        bicam.attack(model, path, steps=1)[0].save(path)


def test_a_detector_is_fitted_again_to_the_same_file(command, folders, tmp_path):
    path = shutil.copy(V1 / "detector.safetensors", tmp_path)
    assert command("detect", "fit", folders, folders, "--false-alarm-rate", 0.5, "-o", path)[0] == 0
