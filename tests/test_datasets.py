import json

import numpy as np
import pytest
from conftest import noise_photo, save_photo
from layouts import make_imagenet, make_voc
from PIL import Image

import bicam
from bicam.datasets import cases_of, match_classes, open_dataset, read_image_list
from bicam.labels import Labels


def regions(case):
    return np.asarray(case.load()[1]).transpose(2, 0, 1)


def test_imagenet_gives_the_union_of_a_photos_boxes(tmp_path):
    data = open_dataset(make_imagenet(tmp_path))
    assert [data.names[sample.classes[0]] for sample in data.samples[:2]] == [
        "n00000000",
        "n00000001",
    ]
    assert regions(cases_of(data, slice(1))[0])[0].sum() == 30 * 20 + 10 * 10


def test_boxes_turn_with_a_rotated_photo(tmp_path):
    data, photo = open_dataset(make_imagenet(tmp_path)), noise_photo()
    upright = regions(cases_of(data, slice(1))[0])[0]
    photo.getexif()[274] = 6
    photo.save(data.samples[0].path, exif=photo.getexif())
    assert np.array_equal(regions(cases_of(data, slice(1))[0])[0], np.rot90(upright, -1))


def test_photos_side_by_side_are_each_others_rival(tmp_path):
    first, second = map(regions, cases_of(open_dataset(make_imagenet(tmp_path)), slice(2), True))
    assert np.array_equal(first[0], second[1])
    assert (first[0][:, :448].any(), first[0][:, 448:].any()) == (True, False)


@pytest.mark.parametrize("below", [".", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_voc_gives_both_pairs_of_a_photo_with_two_classes(below, tmp_path):
    root = make_voc(tmp_path) / below
    assert open_dataset(root, "train").samples[0].classes == (7, 11)
    cases = cases_of(open_dataset(root, masks=True), slice(1))
    assert [(case.target, case.rival) for case in cases] == [(7, 11), (11, 7)]
    assert regions(cases[0]).sum((1, 2)).tolist() == [40 * 20, 40 * 10, 40]


def test_coco_reads_polygons_and_crowds(tmp_path):
    save_photo(tmp_path / "val2017" / "1.jpg")
    content = {
        "images": [{"id": 1, "file_name": "1.jpg"}, {"id": 2, "file_name": "2.jpg"}],
        "categories": [{"id": 18, "name": "dog"}, {"id": 3, "name": "car"}],
        "annotations": [
            {"image_id": 1, "category_id": 3, "segmentation": [[0, 0, 10, 0, 10, 20, 0, 20]]},
            {
                "image_id": 1,
                "category_id": 18,
                "segmentation": {"size": [40, 60], "counts": [2320, 80]},
            },
        ],
    }
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations" / "instances_val2017.json").write_text(json.dumps(content))
    data = open_dataset(tmp_path)
    assert (data.names, [sample.classes for sample in data.samples]) == (
        ("car", "dog"),
        [(0, 1), ()],
    )
    car, dog, _ = regions(cases_of(data, slice(None))[0])
    assert (car[:20, :10].sum(), car.sum(), dog[:, 58:].sum()) == (200, 200, 80)
    with pytest.raises(bicam.BicamError, match=r"instances_train2017\.json is missing"):
        open_dataset(tmp_path, "train")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (make_imagenet, "LOC_val_solution.csv"),
        (make_imagenet, "LOC_synset_mapping.txt"),
        (make_voc, "0.png"),
        (make_voc, "Segmentation/val.txt"),
    ],
)
def test_a_wrong_layout_names_the_missing_file(make, name, tmp_path):
    next(make(tmp_path).rglob(name)).unlink()
    with pytest.raises(bicam.BicamError, match=f"{name} is missing"):
        open_dataset(tmp_path, masks=True)


def test_a_voc_mask_saved_as_colours_is_refused(tmp_path):
    path = next(make_voc(tmp_path).rglob("0.png"))
    Image.open(path).convert("RGB").save(path)
    with pytest.raises(bicam.BicamError, match="not a mask of class numbers"):
        open_dataset(tmp_path, masks=True)


def test_a_class_called_train_is_no_split(tmp_path):
    for name in ("train", "car"):
        save_photo(tmp_path / name / "x.png")
    assert open_dataset(tmp_path).names == ("car", "train")


def test_names_match_by_label_and_never_by_position():
    labels = Labels(["zebra", "ant, emmet"])
    assert match_classes(["Emmet", "0"], labels, {"0": "zebra"}) == {"Emmet": 1, "0": 0}
    with pytest.raises(bicam.BicamError, match=r"'0' names none.*--class-map"):
        match_classes(["0"], labels, None)


@pytest.mark.parametrize(
    "text",
    [
        'path,label\na b.png,"cat, kitty"\nc.png,\n',
        "\ufeffPath;Label\r\na b.png;cat, kitty\r\n;\r\nc.png\r\n\r\n",
        "My photos\n\nlabel\tpath\tnote\n cat, kitty \ta b.png\tx\n\tc.png\t\n",
    ],
)
def test_an_image_list_as_spreadsheets_save_it(text, tmp_path):
    (path := tmp_path / "list.csv").write_bytes(text.encode())
    assert read_image_list(path) == {tmp_path / "a b.png": "cat, kitty", tmp_path / "c.png": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png\n", "header"),
        ("path,label\na,b,c", "line 2"),
        ("path,label\na,x\na,y", "second label"),
    ],
)
def test_an_ambiguous_image_list_says_why(text, message, tmp_path):
    (path := tmp_path / "list.csv").write_text(text)
    with pytest.raises(bicam.BicamError, match=message):
        read_image_list(path)
