"""`bicam.audit` and its command, on a tiny model that has learnt a mark."""

import copy
import json
import os
import shutil
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

import marked
import numpy as np
import pandas as pd
import pytest
import scored
import torch
import torch.nn.functional as F
import zoo
from conftest import noise_photo
from PIL import ExifTags, Image, ImageOps
from test_prompts import saved
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import bicam
from bicam.auditing.trials import MARGINS
from bicam.datasets import match_classes
from bicam.images import list_images
from bicam.labels import labels_for
from bicam.runs.cluster import LOCAL, connected


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """The photos' folder, each file's box, and their audit."""
    root = tmp_path_factory.mktemp("audit")
    boxes = marked.save_photos(root / "photos", 8)
    return root / "photos", boxes, bicam.audit(marked.model(), root / "photos", root / "audit")


def covered(mark, box):
    """The share of the mark that lies in the box."""
    sides = np.minimum(mark[2:], box[2:]) - np.maximum(mark[:2], box[:2])
    return sides.clip(min=0).prod() / marked.MARK**2


def figures(result):
    return [(f.label, f.share, f.removed, f.pasted, f.pasted_control) for f in result.findings]


def counting(model):
    """A list that gets the size of each of the model's passes."""
    sizes = []
    model.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def test_a_mark_at_a_random_place_is_the_first_finding(audited):
    _, boxes, result = audited
    first = result.findings[0]
    assert (first.label, first.share) == ("marked", 1)
    assert first.pasted > 0.9 > 0.1 > first.pasted_control
    assert first.removed > first.removed_control
    assert sorted(first.paths) == sorted(path for path, box in boxes.items() if box)
    for path, box in first.examples:
        assert covered(boxes[path], box) > 0.6
        assert max(box[2] - box[0], box[3] - box[1]) <= 2 * marked.MARK
    ranks = [(finding.confirmed, finding.suspicion) for finding in result.findings]
    assert ranks == sorted(ranks, reverse=True)
    assert {finding.label for finding in result.findings} == set(marked.NAMES)
    assert result.summary()["accuracy"] == 1


@pytest.fixture(scope="module")
def on_backdrops(tmp_path_factory):
    """Each photo's box, and the audit. Two marks in three lie on a plain backdrop."""
    photos, boxes = [], []
    for kind, seed in product(range(3), range(12)):
        photo, box = marked.photo(kind, seed)
        if box and seed % 3:
            mark, photo = photo.crop(box), Image.new("RGB", marked.SIZE, "#c8c8c8")
            photo.paste(mark, box)
        photos.append(photo)
        boxes.append(box)
    return boxes, bicam.audit(marked.model(), photos, tmp_path_factory.mktemp("backdrops"))


def test_a_backdrop_gets_no_credit_for_the_mark_on_it(on_backdrops):
    boxes, result = on_backdrops
    first, *others = (finding for finding in result.findings if finding.label == "marked")
    assert (first.share, first.confirmed) == (1, True)
    assert all(covered(boxes[int(path[1:])], box) > 0.5 for path, box in first.examples)
    assert others
    for finding in others:
        assert not finding.confirmed
        assert max(finding.pasted, finding.pasted_control) < 0.2


def test_the_findings_of_a_class_share_no_cell(audited, on_backdrops):
    for result in (audited[2], on_backdrops[1]):
        times = defaultdict(int)
        for finding in result.findings:
            for example, mask in zip(finding.examples, finding.masks, strict=True):
                times[finding.target, example.path] += mask.astype(int)
        assert len(times) < sum(len(finding.examples) for finding in result.findings)
        assert np.max(list(times.values())) == 1


@pytest.mark.parametrize(
    ("pasted", "removed", "first"),
    [
        ((0.9, 0), (0, 0), "Pasted"),
        ((0.1, 0.25), (1, 0.1), "With it greyed out"),
        ((None, None), (1, 0), "With it greyed out"),
        ((1, 1), (1, 1), None),
        ((0.05, 0), (0.2, 0), None),
    ],
)
def test_a_finding_is_confirmed_if_a_test_beats_its_control(pasted, removed, first, audited):
    tried = dict(zip(MARGINS, (10, 10, 40, 28) if pasted[0] else (10, 10, 0, 0), strict=True))
    shares = dict(zip(MARGINS, (*removed, *pasted), strict=True))
    finding = replace(audited[2].findings[0], tried=tried, **shares)
    assert finding.confirmed == bool(first)
    assert finding.sentences[0].startswith(first or "Pasted")


HALVED = transforms.Compose(
    [
        transforms.Resize((48, 64)),
        transforms.CenterCrop(48),
        transforms.ToTensor(),
        transforms.Normalize((0.5,) * 3, (0.5,) * 3),
    ]
)


@pytest.mark.parametrize("transform", [None, HALVED], ids=["photos", "tensors"])
def test_an_image_folder_is_audited_as_its_folder(transform, audited, tmp_path):
    folder = audited[0]
    model = bicam.load(marked.network(), preprocess=HALVED, labels=marked.NAMES)
    wanted = bicam.audit(model, folder, tmp_path / "folder").findings
    dataset = ImageFolder(folder, transform)
    for source in (dataset, DataLoader(Subset(dataset, range(23, -1, -1)), collate_fn=as_lists)):
        assert bicam.audit(model, source, tmp_path / "dataset").findings == wanted


def as_lists(pairs):
    return list(zip(*pairs, strict=True))


def test_an_image_folder_gives_a_bare_model_its_names_and_preprocessing(audited, tmp_path):
    folder, boxes, _ = audited
    for kind, name in enumerate(marked.NAMES):
        shutil.copytree(folder / name, tmp_path / "photos" / f"{kind} {name}")
    dataset = ImageFolder(tmp_path / "photos", HALVED)
    result = bicam.audit(marked.network(), dataset, tmp_path / "audit")
    assert (result.findings[0].label, result.summary()["accuracy"]) == ("2 marked", 1)
    for path, box in result.findings[0].examples:
        assert covered(boxes[str(folder / "marked" / Path(path).name)], box) > 0.6


def test_a_dataset_that_changes_its_files_is_audited_as_it_gives_them(audited, tmp_path):
    mirrored = ImageFolder(audited[0], loader=lambda path: ImageOps.mirror(Image.open(path)))
    result = bicam.audit(marked.model(), mirrored, tmp_path / "dataset")
    wanted = bicam.audit(marked.model(), [photo for photo, _ in mirrored], tmp_path / "list")
    assert result.findings == wanted.findings


def test_nested_lists_of_paths_are_refused(audited):
    folder = audited[0]
    a, b, c, d = sorted(folder.glob("cold/*"))[:4]
    for kind in (str, Path):
        for nested in ([[a, b], [c, d]], [[a, b, c]], [[folder / "cold", folder / "warm"]]):
            with pytest.raises(bicam.BicamError, match="one flat list"):
                list_images([[kind(path) for path in row] for row in nested])
    with pytest.raises(bicam.BicamError, match="one flat list"):
        list_images([[[a, b], [c, d]]])
    assert [entry.label for entry in list_images([(a, "cat"), (b, "a.png")])] == ["cat", "a.png"]


def test_a_model_without_names_is_told_to_get_labels(audited, tmp_path):
    model, pairs = marked.model(labels=None), [(path, "cold") for path in audited[1]]
    with pytest.raises(bicam.BicamError, match="--labels") as error:
        bicam.audit(model, pairs, tmp_path)
    assert "--class-map" not in str(error.value)
    with pytest.raises(bicam.BicamError, match=r"'cold' names none.*--labels"):
        match_classes(["cold"], labels_for(None, 3), None)


def test_the_trials_are_what_the_plain_model_gives(audited):
    folder, _, result = audited
    net, inputs = marked.network(), {}
    for path in folder.glob("*/*"):
        inputs[str(path)] = marked.PREPROCESS.input(Image.open(path))

    def cutouts(finding):
        patches = F.adaptive_avg_pool2d(torch.tensor(np.array(finding.masks)).float(), 6)
        photos = torch.stack([inputs[example.path] for example in finding.examples])
        return photos, F.interpolate(patches[:, None], 48) > 0.5

    for finding in result.findings:
        donors, masks = cutouts(finding)
        lost = net(donors * ~masks).argmax(1) != finding.target
        assert finding.removed == pytest.approx(lost.float().mean())
        assert finding.tried["removed"] == len(donors)

    # Each pasting is one of those that the pattern's cut-outs and the other photos allow.
    finding = result.findings[0]
    donors, masks = cutouts(finding)
    hosts = [pixels for path, pixels in inputs.items() if Path(path).parent.name != "marked"]
    logits = torch.cat([net(torch.where(masks, donors, host)) for host in hosts]).detach()
    possible = (logits[:, 2] - logits[:, :2].amax(1)).numpy()
    trials = pd.read_parquet(result.page.parent / "trials" / "long").set_index("key")
    for margin in trials.pasted["2.0"]:
        assert np.abs(possible - margin).min() < 1e-4
    assert finding.tried["pasted"] == len(hosts)


def test_its_scan_is_the_plain_scan(audited, tmp_path):
    folder, _, result = audited
    plain = bicam.scan(marked.model(), folder, tmp_path)
    for ours, theirs in zip(result.scan.rows(), plain.rows(), strict=True):
        for name in theirs.keys() - {"digest", "stamp"}:
            assert ours[name] == theirs[name]


def test_it_needs_no_labels_and_boxes_are_in_the_upright_photo(audited, tmp_path):
    _, boxes, _ = audited
    exif, upright = Image.Exif(), {}
    exif[ExifTags.Base.Orientation] = 6
    for number, path in enumerate(boxes):
        turned = Image.open(path).transpose(Image.Transpose.ROTATE_90)
        turned.save(file := tmp_path / os.fsdecode(b"\xff%d.png" % number), exif=exif)
        upright[str(file)] = boxes[path]
    blind = bicam.audit(marked.model(), tmp_path, tmp_path / "audit")
    assert blind.summary()["accuracy"] is None
    assert (blind.findings[0].label, blind.findings[0].share) == ("marked", 1)
    assert all(covered(upright[path], box) > 0.6 for path, box in blind.findings[0].examples)
    assert not bicam.audit(marked.model(), tmp_path, tmp_path / "audit").scan.skipped


def test_a_repeated_audit_gives_what_a_fresh_one_would(audited, tmp_path):
    folder = shutil.copytree(audited[0], tmp_path / "photos")
    model = copy.deepcopy(marked.model())
    sizes = counting(model)

    def stop_in_the_trials(done, total):
        if total != 24 and done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bicam.audit(model, folder, tmp_path / "audit", progress=stop_in_the_trials)
    done = []
    resumed = bicam.audit(model, folder, tmp_path / "audit", progress=lambda n, _: done.append(n))
    assert (resumed.scan.reused, done[0]) == (24, 3)
    assert figures(resumed) == figures(audited[2])

    sizes.clear()
    moved = bicam.audit(model, folder.rename(tmp_path / "moved"), tmp_path / "audit")
    assert sum(sizes) <= 24 + 4  # What is usual, and who the model is.
    assert figures(moved) == figures(resumed)
    assert all(Path(example.path).exists() for example in moved.findings[0].examples)

    for seed, path in enumerate(moved.findings[0].paths[:2], 50):
        marked.photo(1, seed)[0].save(path)
    again, fresh = (bicam.audit(model, tmp_path / "moved", tmp_path / n) for n in ("audit", "new"))
    assert again.scan.reused == 22
    assert figures(again) == figures(fresh)
    assert len(again.findings[0].paths) == 6


def test_ray_gives_the_same_findings(audited, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or they starve on a busy machine.
    model = bicam.load(marked.network(bare=True), preprocess=marked.PREPROCESS, labels=marked.NAMES)
    here = bicam.audit(model, audited[0], tmp_path / "here")
    with connected(LOCAL, num_cpus=1):
        there = bicam.audit(model, audited[0], tmp_path / "there", ray=LOCAL)
    assert here.findings[0].confirmed
    assert figures(there) == figures(here)
    assert there.findings[0].examples == here.findings[0].examples


class Marked(torch.nn.Module):
    """The marked model's logits, through `function`."""

    def __init__(self, function):
        super().__init__()
        self.net, self.function = marked.network(), function

    def forward(self, pixels, **inputs):
        return self.function(self.net(pixels), **inputs)


def log_odds(z):
    return z[:, 2:] - z[:, :2].logsumexp(1, keepdim=True)


@pytest.mark.parametrize(
    ("function", "options", "target"),
    [
        (log_odds, {}, 1),
        (lambda z: log_odds(z).sigmoid(), {"labels": ["marked"]}, 1),
        (lambda z: {"kind": z.softmax(1), "other": z}, {"output": "kind"}, 2),
        # The mark's class is never the best.
        (lambda z: torch.cat([z[:, :1] + 50, log_odds(z)], 1), {"task": "multi-label"}, 1),
    ],
    ids=["one logit", "one sigmoid", "a key", "multi-label"],
)
def test_every_readout_with_classes(function, options, target, audited, tmp_path):
    folder, boxes, _ = audited
    model = bicam.load(Marked(function), preprocess=marked.PREPROCESS, **options)
    findings = bicam.audit(model, folder, tmp_path, truth=False).findings
    first = next(finding for finding in findings if finding.target == target)
    assert first.pasted > 0.8
    assert all(covered(boxes[path], box) > 0.5 for path, box in first.examples)
    # Every photo has the multi-label model's first class, so there is nowhere to paste it.
    assert any(finding.pasted is None for finding in findings) == ("task" in options)


def test_each_photo_keeps_its_own_inputs(audited, tmp_path):
    """Photos whose row vetoes the mark's class can never be turned into it."""
    photos, boxes = zip(*((Image.open(path), box) for path, box in audited[1].items()), strict=True)
    veto = torch.tensor([[0.0, 0.0, 0.0 if box else -99.0] for box in boxes])
    model = bicam.load(Marked(lambda z, veto: z + veto), preprocess=marked.PREPROCESS)
    findings = bicam.audit(model, photos, tmp_path, inputs={"veto": veto}).findings
    first = next(finding for finding in findings if finding.target == 2)
    assert (first.share, first.pasted) == (1, 0)
    assert all(covered(boxes[int(path[1:])], box) > 0.5 for path, box in first.examples)


def test_prompts_are_classes_however_low_they_score(tmp_path):
    saved("Siglip", tmp_path / "siglip")
    model = bicam.load(tmp_path / "siglip", prompts=["a cat", "a dog"])
    photos = [noise_photo(seed) for seed in range(10)]
    logits = model.predict(photos)
    result = bicam.audit(model, photos, tmp_path / "audit")
    assert result.findings
    for finding in result.findings:
        assert finding.label == model.prompts[finding.target]
        for path in finding.paths:
            own = logits[int(path[1:])]
            assert own.argmax() == finding.target or own[finding.target] > 0
    with pytest.raises(bicam.BicamError, match="at least two classes"):
        bicam.audit(bicam.load(tmp_path / "siglip", prompts=["a cat"]), photos, tmp_path / "one")


def test_photos_of_many_shapes_on_a_windowed_model(tmp_path):
    net = zoo.lively(zoo.torchvision_swin())
    model = bicam.load(net, preprocess=bicam.Preprocess(40), output=lambda z: z[:, :2])
    sizes = [(60, 40), (40, 60)] * 4
    result = bicam.audit(model, [noise_photo(*both) for both in enumerate(sizes)], tmp_path)
    examples = [example for finding in result.findings for example in finding.examples]
    assert len({sizes[int(path[1:])] for path, _ in examples}) == 2
    for path, (left, top, right, bottom) in examples:
        width, height = sizes[int(path[1:])]
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height


def test_copies_of_one_photo_are_no_pattern(tmp_path):
    result = bicam.audit(marked.model(), [marked.photo(2, 0)[0]] * 6, tmp_path)
    assert (result.findings, result.too_small) == ([], ["marked"])


def test_a_model_that_gives_no_photo_a_class_has_no_findings(tmp_path):
    model = scored.loaded(scored.Then(lambda z: z - 99), task="multi-label")
    assert not bicam.audit(model, [noise_photo(n) for n in range(5)], tmp_path).findings


def test_what_is_refused_costs_nothing(audited, tmp_path):
    folder, model = audited[0], marked.model()
    with pytest.raises(bicam.BicamError, match="an audit needs classes"):
        bicam.audit(scored.regression(), folder, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    bicam.scan(model, folder, tmp_path / "run")
    with pytest.raises(bicam.BicamError, match="another kind of run"):
        bicam.audit(model, folder, tmp_path / "run")
    (tmp_path / "audit.html").write_text("mine")
    with pytest.raises(bicam.BicamError, match="no report that bicam wrote"):
        bicam.audit(model, folder, tmp_path)
    assert (tmp_path / "audit.html").read_text() == "mine"
    (tmp_path / "broken.png").touch()
    with pytest.raises(bicam.BicamError, match=r"every image failed.*broken\.png"):
        bicam.audit(model, [tmp_path / "broken.png"], tmp_path / "none")


def test_the_command(audited, command, tmp_path):
    shutil.copytree(audited[0], "photos")
    Path("photos/cold/broken.png").touch()
    status, printed, errors = command("audit", "photos", "-o", "audit", model="marked:model")
    first = audited[2].findings[0]
    assert (status, "broken.png" in errors) == (1, True)
    assert f"1. marked\n     Pasted into other photos, it turns {first.pasted:.0%}" in printed
    assert f"({round(first.pasted * 16)} of 16; random crops: 0 of " in printed
    doubtful = sum(not finding.confirmed for finding in audited[2].findings)
    assert f"did not clearly beat random parts: {doubtful}\n" in printed
    assert "accuracy 100.0%" in printed
    assert Path("audit/audit.html").exists()

    _, printed, _ = command("audit", "photos", "-o", "audit", "--json", model="marked:model")
    content = json.loads(printed)
    assert (content["reused"], content["findings"][0]["pasted"]) == (24, first.pasted)
    assert content["findings"][0]["confirmed"]
    assert content["findings"][0]["examples"][0]["box"] == list(first.examples[0].box)
