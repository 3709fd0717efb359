import json

import numpy as np
import pytest
from conftest import noise_photo, save_photo
from layouts import make_imagenet, make_voc
from PIL import Image

import bicam
from bicam.datasets import cases_of, open_dataset


def regions(case):
    return np.asarray(case.regions()).transpose(2, 0, 1)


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


def test_voc_leaves_difficult_objects_out(tmp_path):
    objects = (("cat", 0), ("cat", 1), ("dog", 1))
    xml = "".join(
        f"<object><name>{n}</name><difficult>{d}</difficult></object>" for n, d in objects
    )
    next(make_voc(tmp_path).rglob("0.xml")).write_text(f"<annotation>{xml}</annotation>")
    sample = open_dataset(tmp_path).samples[0]
    assert (sample.classes, sample.difficult) == ((7,), (11,))
    assert open_dataset(tmp_path, masks=True).samples[0].classes == (7, 11)


@pytest.mark.parametrize("photos", ["val2017", "images/val2017", "images/val2014"])
def test_coco_reads_polygons_and_crowds(photos, tmp_path):
    save_photo(tmp_path / photos / "1.jpg")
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
    (tmp_path / "annotations" / f"instances_val{photos[-4:]}.json").write_text(json.dumps(content))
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


def test_imagenets_validation_photos_sorted_into_class_folders(tmp_path):
    flat = open_dataset(make_imagenet(tmp_path))
    for sample in flat.samples[:-1]:
        folder = sample.path.with_name(flat.names[sample.classes[0]])
        folder.mkdir(exist_ok=True)
        sample.path.rename(folder / sample.path.name)
    moved = open_dataset(tmp_path).samples
    assert [(s.path.name, s.classes, s.path.exists()) for s in moved] == [
        (s.path.name, s.classes, True) for s in flat.samples
    ]


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        ("train car train/.ipynb_checkpoints", ("car", "train")),
        ("valid invalid", ("invalid", "valid")),
        ("Train/car Val/car Val/train", ("car", "train")),
    ],
)
def test_a_class_called_train_is_no_split(folders, names, tmp_path):
    for name in folders.split():
        save_photo(tmp_path / name / "x.png")
    assert open_dataset(tmp_path).names == names


def test_splits_with_no_class_folders_are_no_classes(tmp_path):
    for name in ("train", "val"):
        save_photo(tmp_path / name / "x.png")
    with pytest.raises(bicam.BicamError, match="in no class folder"):
        open_dataset(tmp_path)


def test_class_folders_name_the_files_left_out(folders):
    (folders / "eel" / "scan.dcm").touch()
    (skipped,) = open_dataset(folders).skipped
    assert skipped.startswith(str(folders / "eel" / "scan.dcm"))
