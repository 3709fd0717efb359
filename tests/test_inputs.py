"""Other arguments beside the pixels, and datasets in place of lists."""

import datasets
import numpy as np
import pandas as pd
import pytest
import scored
import torch
import zoo
from conftest import noise_photo, save_photo
from scored import Fusion, Then, loaded, rows_for_fusion
from torch.utils import data
from torchvision.datasets import ImageFolder
from zoo import assert_same

import bicam
from bicam.adversarial import attack_each

PHOTOS = [noise_photo(seed) for seed in range(5)]
X, ROWS = scored.tensors(PHOTOS), rows_for_fusion(5)
LABELS = [4, 3, 3, 0, 1]
NAMES = ["eel", "dog", "dog", "ant", "bee"]


def rows(numbers):
    return {name: value[numbers] for name, value in ROWS.items()}


def fixed(number):
    """The model with one image's row built in."""
    module = Fusion()
    module.forward = lambda pixels: Fusion.forward(module, pixels, **rows([number]))
    return loaded(module)


@pytest.mark.parametrize("method", ["bicam+", "bicam+:thorough", "beyond-intuition", "lrp"])
def test_each_row_stays_with_its_image(method):
    method, settings = bicam.methods.parse_method(method)
    options = {"method": method, **settings}
    result = bicam.explain(loaded(Fusion()), PHOTOS, inputs=ROWS, batch_size=3, **options)
    assert_same(result.logits, Fusion()(X, **ROWS))
    assert_same(result.values[4:], bicam.explain(fixed(4), PHOTOS[4], **options).values)


def test_a_hundred_photos_and_a_data_frame_in_one_call():
    photos, inputs = [noise_photo(seed) for seed in range(100)], rows_for_fusion(100)
    given = {name: value.tolist() for name, value in inputs.items()}
    given["table"] = pd.DataFrame(given["table"])
    wanted = Fusion()(scored.tensors(photos), **inputs)
    assert_same(bicam.explain(loaded(Fusion()), photos, inputs=given).logits, wanted)
    assert_same(loaded(Fusion()).predict(photos, inputs=given), wanted)


def test_an_additive_mask_may_hold_infinity():
    module, mask = Then(lambda z, mask: z * mask.softmax(1)), torch.tensor([[0, -torch.inf, 0]])
    assert_same(bicam.explain(module, X, inputs={"mask": mask}).logits, module(X, mask=mask))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (None, "inputs="),
        (rows([0, 1]), "2 rows for 5 images"),
        (ROWS | {"table": ROWS["table"] * torch.nan}, "table.*NaN"),
        (ROWS | {"table": ["a"] * 5}, "table.*numbers"),
        (ROWS | {"age": torch.ones(5)}, "age"),
    ],
)
def test_bad_inputs_are_named(inputs, cause):
    model = loaded(Fusion())
    for call in (bicam.explain, bicam.Model.predict, bicam.attack):
        with pytest.raises(bicam.BicamError, match=cause):
            call(model, PHOTOS, inputs=inputs)


def test_faithfulness_gives_each_image_its_row():
    model = loaded(Fusion())
    result = bicam.explain(model, PHOTOS, inputs=ROWS)
    curves = bicam.faithfulness(model, PHOTOS, result, inputs=ROWS, steps=3, batch_size=3)
    alone = bicam.faithfulness(fixed(4), PHOTOS[4], result[4], steps=3)
    assert_same(curves.lif["logit"][4:], alone.lif["logit"])


def test_attacks_and_the_report_drop_the_row_of_an_unreadable_file(tmp_path):
    model, photos = loaded(Fusion()), [tmp_path / "gone.png", *PHOTOS[1:]]
    found = list(attack_each(model, photos, inputs=ROWS, steps=2, batch_size=3, failures=[]))
    (alone,) = bicam.attack(fixed(4), PHOTOS[4], steps=2)
    assert (np.asarray(found[-1].image) == np.asarray(alone.image)).mean() > 0.99
    assert found[-1].plot(model).axes
    pages = [
        bicam.view(model, photos, inputs=ROWS, batch_size=3, failures=[]),
        bicam.view(model, photos[1:], inputs=rows(slice(1, 5)), batch_size=3),
    ]
    with_gap, without = (page.html.split('"chances"')[-1] for page in pages)
    assert with_gap == without


def test_the_detector_takes_inputs(tmp_path):
    model, clean = loaded(Fusion()), [noise_photo(seed) for seed in range(20)]
    detector = bicam.Detector.fit(model, clean, false_alarm_rate=0.2, inputs=rows_for_fusion(20))
    detector.save(tmp_path / "d.safetensors")
    scores = bicam.Detector.load(tmp_path / "d.safetensors", model).score(PHOTOS, inputs=ROWS)
    alone = bicam.Detector(fixed(4), detector.seed, detector.scale, 0, 0.2, {})
    assert_same(scores[4:], alone.score(PHOTOS[4]), 1e-2)


def test_a_scan_redoes_a_changed_row(tmp_path):
    paths = [save_photo(tmp_path / f"{9 - seed}.png", seed) for seed in range(5)]
    model, inputs = loaded(Fusion()), rows(list(range(5)))
    truths = (Fusion()(X, **inputs).argmax(1) + 1) % 3
    source = list(zip(paths, truths, strict=True))
    bicam.scan(model, source, tmp_path / "run", inputs=inputs)
    inputs["ids"][1, 0] = (inputs["ids"][1, 0] + 1) % 9
    run = bicam.scan(model, source, tmp_path / "run", inputs=inputs)
    assert run.reused == 4
    assert_same([row["logits"] for row in run.rows()][::-1], Fusion()(X, **inputs))
    (worst,) = scored.photos_of(run.report(model, limit=1))
    logits = Fusion()(X, **inputs)[9 - int(worst["name"][0])]
    assert_same(worst["chances"], logits.softmax(0).sort(descending=True).values)
    with pytest.raises(bicam.BicamError, match="holds no inputs"):
        bicam.ScanRun(run.folder).report(model)


class Pairs:
    """With no base class, as torch allows."""

    def __len__(self):
        return len(PHOTOS)

    def __getitem__(self, number):
        return PHOTOS[number], LABELS[number]


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X, LABELS, strict=True)


def collate(batch):
    photos, labels = zip(*batch, strict=True)
    return {"pixel_values": scored.tensors(photos), "labels": torch.tensor(labels)}


def hugging_face(transform=False):
    """Its classes are in another order than the model's."""
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=sorted({*NAMES})[::-1]),
    }
    found = datasets.Dataset.from_dict(
        {"image": PHOTOS, "label": NAMES}, datasets.Features(features)
    )
    if transform:
        found.set_transform(
            lambda batch: {"pixel_values": scored.tensors(batch["image"]), "label": batch["label"]}
        )
    return found


TENSORS = data.TensorDataset(X, torch.tensor(LABELS))
SOURCES = {
    "pairs": lambda: list(Pairs()),
    "named pairs": lambda: list(zip(PHOTOS, NAMES, strict=True)),
    "plain class": Pairs,
    "dataset": lambda: TENSORS,
    "shuffled": lambda: data.DataLoader(TENSORS, 2, shuffle=True, drop_last=True),
    "shuffled list": lambda: data.DataLoader(list(Stream()), 2, shuffle=True),
    "workers": lambda: data.DataLoader(
        Pairs(), 2, True, num_workers=1, collate_fn=collate, multiprocessing_context="fork"
    ),
    "unbatched": lambda: data.DataLoader(TENSORS, None, shuffle=True),
    "stream": lambda: data.DataLoader(Stream(), 2),
    "hugging face": hugging_face,
    "transformed": lambda: hugging_face(transform=True),
    "as torch": lambda: data.DataLoader(hugging_face().with_format("torch"), 2),
    "streamed": lambda: hugging_face().to_iterable_dataset(),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_dataset_is_explained_and_scanned_in_its_order(make, model, tmp_path):
    wanted = bicam.explain(model, X)
    assert_same(bicam.explain(model, make()).values, wanted.values)
    assert bicam.scan(model, make(), tmp_path).reused == 0
    run = bicam.scan(model, make(), tmp_path)
    found = list(run.rows())
    assert (run.reused, [row["true_class"] for row in found]) == (5, LABELS)
    assert_same([row["map"] for row in found], wanted.values[:, 0])
    assert run.explanation(found[3]).photos[0].std() > 20
    mistakes = (wanted.classes[:, 0] != torch.tensor(LABELS)).sum()
    assert len(scored.photos_of(run.report(model))) == mistakes


def test_an_image_folders_classes_go_by_name(model, folders, tmp_path):
    def classes(source):
        return [row["true_class"] for row in bicam.scan(model, source, tmp_path / "run").rows()]

    wanted = [3] * 4 + [4] * 4 + [2] * 4
    assert classes(ImageFolder(folders)) == wanted
    assert classes(data.Subset(ImageFolder(folders), [11, 0])) == [2, 3]
    assert classes(ImageFolder(folders, target_transform=[3, 4, 2].__getitem__)) == wanted


def test_a_changed_image_of_a_dataset_is_redone(model, tmp_path):
    bicam.scan(model, PHOTOS, tmp_path)
    run = bicam.scan(model, [noise_photo(9), *PHOTOS[:0:-1]], tmp_path)
    assert run.reused == 4
    assert_same([row["logits"] for row in run.rows()][1:], zoo.small_model().module(X[1:].flip(0)))
