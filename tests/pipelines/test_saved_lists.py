"""What editors and spreadsheets do to a list gives the right value, or a message with the cause."""

import unicodedata

import pytest

from svface.pipelines.data.photos.image_lists import read_image_list
from svface.pipelines.data.photos.landmark_lists import read_landmarks
from svface.pipelines.detect.labels import read_labels
from svface.pipelines.evaluate.formats.ijb_lists import read_ijb
from svface.pipelines.evaluate.formats.megaface_lists import read_distractors, read_labelled, read_noise
from svface.pipelines.runtime.errors import InputError

POINTS = "38 52 74 52 56 72 42 92 71 92"


def written(folder, text, name="list.txt"):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_bare_path_may_hold_commas_and_semicolons(tmp_path, quote):
    names = ["King, Ada/1.jpg", "King, Ada/2;b.jpg", "Bo/1.jpg"]
    file = written(tmp_path, "path\n" + "".join(f"{quote}{name}{quote},\r\n" for name in names))
    found, people = read_labelled(file)
    assert (found, people.tolist()) == (names, [1, 1, 0])
    assert read_distractors(file) == names


def test_the_files_decide_where_every_row_has_a_comma(tmp_path):
    file = written(tmp_path, "King, Ada/1.jpg\nKing, Ada/2.jpg\nKing, Bo/1.jpg")
    assert read_distractors(file) == ["Ada/1.jpg", "Ada/2.jpg", "Bo/1.jpg"]
    (tmp_path / "crops/King, Ada").mkdir(parents=True)
    (tmp_path / "crops/King, Ada/1.jpg").touch()
    names, people = read_labelled(file, tmp_path / "crops")
    assert (names, people.tolist()) == (["King, Ada/1.jpg", "King, Ada/2.jpg", "King, Bo/1.jpg"], [0, 0, 1])


def test_noise_matches_through_commas_and_accents(tmp_path):
    file = written(tmp_path, unicodedata.normalize("NFD", "King, Ada_1.jpg\nZoë_1.jpg\n7,Bo_1.jpg"))
    names = ["a/King, Ada_1.jpg", "a/Ada_1.jpg", "z/Zoë_1.jpg", "b/Bo_1.jpg"]
    assert read_noise(file, names, 1)[0].tolist() == [True, False, True, True]


def test_missing_values_are_nobody_and_a_thousand_is_not_one(tmp_path):
    people = ["#DIV/0!", "#NAME?", "n/a", "<NA>", "Nan", "1", "1.000", "1.00"]
    file = written(tmp_path, "".join(f"{at}.jpg;{person}\n" for at, person in enumerate(people)))
    assert [row.person for row in read_image_list(file)] == ["", "", "", "", "Nan", "1", "1.000", "1"]


def test_a_remark_that_passes_for_the_person_is_refused(tmp_path):
    with pytest.raises(InputError, match="one person, 'checked'"):
        read_labelled(written(tmp_path, "a/1.jpg,checked\nb/1.jpg,checked"))


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_image_list, "a.jpg,1.23457E+11", "line 1: a spreadsheet has rounded"),
        (
            read_image_list,
            "a,1.jpg\n#REF!,2.jpg\n#REF!,#REF!",
            "line 3: .*'#REF!' stands for a missing value",
        ),
        (read_landmarks, f"a.jpg \u2212{POINTS}", "'\u221238' is no plain number"),
        (read_labels, "a.jpg\n1\n1,010\t20\t30\t40", "line 3: .*'1,010' may have a thousands separator"),
        (read_labels, "a.jpg\n1\n1.010;20,5;30;40", "line 3: found '1.010 20,5"),
    ],
)
def test_what_cannot_be_known_is_refused_with_its_cause(tmp_path, read, text, cause):
    with pytest.raises(InputError, match=cause):
        list(read(written(tmp_path, text)))


@pytest.mark.parametrize(
    ("members", "pairs", "cause"),
    [
        ("1.jpg 5 1\n2.jpg 6 2", "t1,t2,same\n#N/A,6,0\n5,6,0\n5,5,1", "line 2: .*missing value"),
        ("1.jpg;5;69.544\n2.jpg;6;69.545", "5 6 0\n5 5 1", "line 1: .*whole numbers"),
    ],
)
def test_ijb_loses_no_pair_and_merges_no_media(tmp_path, members, pairs, cause):
    written(tmp_path, members, "face_tid_mid.txt")
    written(tmp_path, f"1.jpg {POINTS} 0.9\n2.jpg {POINTS} 0.8", "name_5pts_score.txt")
    written(tmp_path, pairs, "template_pair_label.txt")
    with pytest.raises(InputError, match=cause):
        read_ijb(tmp_path)
