import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bicam import BicamError
from bicam.datasets import match_classes, read_image_list
from bicam.datasets.truth import classes_by_folder, classes_by_label
from bicam.files import read_text
from bicam.labels import Labels, imagenet, read_labels

PETS = ("cat", "dog", "fox")
DIGITS = tuple(sorted(map(str, range(12))))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(text, name="file.csv", encoding="utf-8"):
        (path := tmp_path_factory.getbasetemp() / name).write_bytes(text.encode(encoding))
        return path

    return save


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufeff"), max_size=12))
def test_any_short_utf8_is_read_as_utf8(saved, text):
    assert read_text(saved(text)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_texts_that_look_like_no_language(encoding, saved):
    for text in ("°C", "™", "path,label\nd/€5.png,dog\n", "coding: cp1252\né", "x\n" * 9999 + "é"):
        assert read_text(saved(text, encoding=encoding)) == text


@pytest.mark.parametrize(
    "text",
    [
        "cat\rdog\rfox",
        "Label\ncat\ndog\nfox\n",
        '"cat",,\r\n"dog",,\r\n"fox",,\r\n,,\r\n',
        "1,dog\n0,cat\n2,fox",
        "1.0;dog\n0.0;cat\n\n2.0;fox",
        "2\tdog\n1\tcat\n3\tfox",
        "dog,1\ncat,0\nfox,2",
        "1 dog\n0 cat\n2 fox",
        "index name\n1 dog\n0 cat\n2 fox",
        "names:\n  1: dog\n  0: cat\n  2: fox",
        ",0\n0,cat\n1,dog\n2,fox",
        ",0\ndog,1\ncat,0\nfox,2",
        ",name,class_id\n0,dog,1\n1,cat,0\n2,fox,2",
        '"","x"\n"1","cat"\n"2","dog"\n"3","fox"',
        "My classes\n\nLabel;Class name;Note\n1;dog;a, b\n0;cat\n2;fox",
        "name,colour\ncat,grey\ndog,black\nfox,red",
    ],
)
def test_a_label_file_as_programs_save_it(text, saved):
    assert read_labels(saved(text)) == PETS


@pytest.mark.parametrize(
    "names",
    [
        ("cat, kitty", "dog, hound"),
        ("label, tag", "dog"),
        ("text", "label", "name"),
        (*"abcde", "class, category", "f, g, h"),
        ("911, Porsche", "500, Fiat"),
        ("0 stars", "1 star", "2 stars"),
        ("0 to 9", "10 to 19"),
        ("1:1", "4:3", "16:9"),
        ("2", "0", "1"),
        ('12" record', '"Big" cat'),
        tuple(f"{key} {words}" for key, words in imagenet().items()),
    ],
)
def test_one_name_a_line_is_kept_as_it_is(names, saved):
    assert read_labels(saved("\n".join(names))) == names


@given(st.permutations(range(12)), st.sampled_from(",;\t"), st.booleans())
def test_digit_names_in_any_order_under_a_header(saved, order, delimiter, flip):
    rows = [("index", "name"), *((str(i), DIGITS[i]) for i in order)]
    text = "\n".join(delimiter.join(row[::-1] if flip else row) for row in rows)
    assert read_labels(saved(text)) == DIGITS


@pytest.mark.parametrize("names", [PETS, DIGITS, ("1", "2", "3")])
def test_a_mapping_is_read_the_right_way_round(names, saved):
    pairs = list(enumerate(names))[::-1]
    for mapping in (dict(pairs), {name: index for index, name in pairs}):
        assert read_labels(mapping) == read_labels(saved(json.dumps(mapping), "l.json")) == names


def test_the_heads_size_settles_gaps():
    assert read_labels({0: "cat", 2: "fox"}, count=3) == ("cat", "class 1", "fox")
    with pytest.raises(BicamError, match=r"'fox' the index 2, but .* 2 classes"):
        read_labels({0: "cat", 2: "fox"}, count=2)
    assert read_labels({1: "cat", 2: "dog"}, count=3) == ("class 0", "cat", "dog")
    assert read_labels({1: "cat", 2: "dog"}, count=2) == ("cat", "dog")
    with pytest.raises(BicamError, match=r"3 labels, but .* 2 classes"):
        read_labels(dict(enumerate(PETS)), count=2)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (set(PETS), "no order"),
        ({1: "cat", 2: "dog"}, "no class 0"),
        ({"cat": 0, "dog": None}, "'dog' the index None"),
        ([{"name": "cat"}], "not mappings"),
        ("0,cat\n2,dog", "no class 1"),
        ("0: cat\n0: dog", "index 0 twice"),
        ("index,name\n0,cat\n1,dog\nx,fox", "'x'"),
        ("index,name\n0,cat\n1,", "line 3"),
        ('cat\n"dog\nfox', "line 2 .* quote"),
        ("\n".join(f"{i},{name}" for i, name in enumerate(DIGITS)), "add a header"),
        ("PK\3\4\0", "not plain text"),
        ("", "line 1"),
    ],
)
def test_unclear_labels_say_why(source, message, saved):
    with pytest.raises(BicamError, match=message):
        read_labels(saved(source) if isinstance(source, str) else source)


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nd/a b.png,"cat, kitty"\nc.png,\n',
        "\ufeffPath;Label\r\nd\\a b.png;cat, kitty\r\n;\r\nc.png\r\n\r\n",
        "My photos\n\nlabel\tpath\tnote\n cat, kitty \td/a b.png\tx\n\tc.png\t\n",
        ',path,label,note\n0,d/a b.png,"cat, kitty" \n,path,label,note\n1,c.png,,"two\nlines"',
    ],
)
def test_an_image_list_as_spreadsheets_save_it(text, saved):
    path = saved(text)
    assert read_image_list(path) == {
        path.parent / "d" / "a b.png": "cat, kitty",
        path.parent / "c.png": None,
    }


@given(
    st.lists(st.text("aé1 ,;\t\"'", min_size=1).map("x{}x".format), max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_an_image_list_gives_back_what_was_written(saved, labels, delimiter, encoding):
    with (path := saved("")).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("path", "label"), *enumerate(labels)])
    assert list(read_image_list(path).values()) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png\n", "header"),
        ("path,label\na,b,c", "line 2"),
        ("path,label\na,x\na,y", "second label"),
        ("path,label,label\na,x,y", "two columns"),
        ('path,label\na,x\nb,"y', "line 3 .* quote"),
        ('path,label,note\na,x,"big\nb,y,"small"\n', "line 2 .* quote"),
        ('path,label,note\na,x,"\nb,y,"\n', "line 2 .* quote"),
        pytest.param('path,label\na,"x\n' + "b,y\n" * 40000, "line 2 .* quote", id="long"),
    ],
)
def test_an_ambiguous_image_list_says_why(text, message, saved):
    with pytest.raises(BicamError, match=message):
        read_image_list(saved(text))


def column(cells, names, mapping=None):
    return list(classes_by_label(dict(enumerate(cells)), Labels(names), mapping or {}).values())


def test_a_column_is_all_names_or_all_indices():
    assert column(["1.0", None, "0", "2,0", "1.00e+00"], PETS) == [1, None, 0, 2, 1]
    assert column(["0", "1", "2"], ["1", "2", "3"]) == [0, 1, 2]
    assert column(["1.0", "3.0"], ["1", "2", "3"]) == [0, 2]
    assert column(["7", "other"], ["other", "007"]) == [1, 0]
    assert column(["kitty", "1.0", "2"], PETS, {"kitty": "cat", "1": "fox"}) == [0, 2, 2]
    for cells, message in ((["cat", "1"], "all names"), (["3"], "0 to 2"), (["cta"], "class-map")):
        with pytest.raises(BicamError, match=message):
            column(cells, PETS)


def test_names_match_by_label_and_never_by_position():
    labels = Labels(["zebra", "ant, emmet"])
    assert match_classes(["Emmet", "0"], labels, {"0": "zebra"}) == {"Emmet": 1, "0": 0}
    with pytest.raises(BicamError, match=r"'0' names none.*--class-map"):
        match_classes(["0"], labels, None)


def test_a_class_maps_classes_are_one_column(saved):
    labels = Labels(["1", "2", "3"])
    for source in (saved("name;class\na;0.0\nb;1.0"), saved('{"a": 0, "b": 1}', "map.json")):
        assert match_classes("b", labels, source) == {"b": 1}
    assert match_classes("b", labels, {"b": 1}) == {"b": 1}


def test_a_class_map_finds_a_folder_as_macos_spells_it():
    assert by_folder("cre\u0300me", {"cr\u00e8me": "dog"}) == [1]


def test_a_class_map_row_that_matches_nothing():
    labels, mapping = Labels(PETS), {"Dog": "cat"}
    for match in (
        lambda: match_classes(["dog"], labels, mapping),
        lambda: column(["dog"], PETS, mapping),
        lambda: by_folder("dog", mapping),
        lambda: by_folder("2024", mapping),
    ):
        with pytest.raises(BicamError, match="row 'Dog' matches no"):
            match()
    with pytest.raises(BicamError, match="class map, unknown class 'wolf'"):
        match_classes(["a"], labels, {"a": "cat", "b": "wolf"})
    assert match_classes(["cat"], labels, mapping, among=["cat", "Dog"]) == {"cat": 0}


def by_folder(folders, mapping=None):
    paths = [Path("/data", folder, "x.png") for folder in folders.split()]
    labels = Labels(["cat", "dog", "train, railroad train"])
    return list(classes_by_folder(paths, Path("/data"), labels, mapping or {}).values())


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("train", [None]),
        ("train test", [None, None]),
        ("train/a train/b", [None, None]),
        ("train/train", [None]),
        ("cat/train dog/train", [0, 1]),
        ("train cat .", [2, 0, None]),
        ("train/steam cat/grey", [2, 0]),
        ("train/cat train/train val/train", [0, 2, 2]),
    ],
)
def test_a_split_is_never_taken_for_a_class(folders, classes):
    assert by_folder(folders) == classes


def test_photos_in_a_split_but_in_no_class_are_an_error():
    for folders, message in (("train val/cat", "is a split"), ("train/cat train/a", "'a' names")):
        with pytest.raises(BicamError, match=message):
            by_folder(folders)
    assert by_folder("train", {"train": 2}) == [2]
