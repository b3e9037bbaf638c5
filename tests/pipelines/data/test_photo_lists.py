import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from svface.pipelines.data.photos.image_lists import read_image_list
from svface.pipelines.data.photos.landmark_lists import read_landmarks
from svface.pipelines.evaluate.formats.megaface_lists import read_labelled
from svface.pipelines.runtime.errors import InputError

pytestmark = pytest.mark.quick

INTERLEAVED, PLANAR = "108 110 146 116 118 135 108 154 138 160.5", "108 146 118 108 138 110 116 135 154 160.5"
TAB = "\t"


def written(folder, text):
    (folder / "list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "list.txt"


@pytest.mark.parametrize(
    "text",
    [
        "a, b/1.JPG 7",
        "a, b/1.JPG\t7\r\n\r\n",
        '\ufeffMy photos,\npath,person\n"a, b/1.JPG",7\n,\n',
        "a, b\\1.JPG;7.0;;",
        "# a note\na, b/1.JPG , 7".replace("a, b/1.JPG ", '"a, b/1.JPG"'),
        '7,"a, b/1.JPG"',
        ',path,person\n0,"a, b/1.JPG",7',
        'label,path,split\n7,"a, b/1.JPG",train',
        "Name;age;path\n7;41;a, b/1.JPG",
        "# b/1.jpg 8\na, b/1.JPG 7",
        "0\t7.000000\ta, b/1.JPG",
        "1\ta, b/1.JPG\t7\t0\t0\t9\t9",
    ],
)
def test_a_list_of_people_however_it_was_saved(tmp_path, text):
    assert [row[1:] for row in read_image_list(written(tmp_path, text))] == [("a, b/1.JPG", "7")]


names = st.from_regex(r"[a-zé李][a-zé李 ,;'_-]{0,6}[a-z]", fullmatch=True).filter(lambda name: name != "nan")


@given(st.lists(st.tuples(names, names), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_a_spreadsheet_saves_comes_back(tmp_path_factory, rows, separator):
    rows, text = [(f"{folder}/1.jpg", person) for folder, person in rows], io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("path", "person"), *rows])
    assert [
        row[1:] for row in read_image_list(written(tmp_path_factory.mktemp("list"), text.getvalue()))
    ] == rows


def test_one_name_in_two_spellings(tmp_path, caplog):
    file = written(tmp_path, "1.jpg,Zo\u00eb\n2.jpg,Zoe\u0308\n3.jpg,Иван\n4.jpg,ИВАН")
    assert read_labelled(file)[1].tolist() == [0, 0, 2, 1]
    (folders := tmp_path / "bare.txt").write_text("Zo\u00eb/1.jpg\nZoe\u0308/2.jpg\nAl/1.jpg", "utf-8")
    assert read_labelled(folders)[1].tolist() == [1, 1, 0]
    (line,) = caplog.messages
    assert "'ИВАН'" in line and "count as two people" in line


@pytest.mark.parametrize(
    ("text", "people"),
    [
        ("a b/1.jpg,\nb/1.jpg,Ann", ["", "Ann"]),
        (",a b/1.jpg\nAnn,b/1.jpg", ["", "Ann"]),
        ("Ann\ta b/1.jpg\n\tb/1.jpg", ["Ann", ""]),
        ("person,path\n#note\nAnn,a b/1.jpg\n# Al,b/1.jpg\n#12,b/1.jpg", ["Ann", "#12"]),
        ("#b/1.jpg,Al\na b/1.jpg,Ann\nb/1.jpg,Bo", ["Ann", "Bo"]),
    ],
)
def test_blank_names_and_hashes_cost_no_label(tmp_path, text, people):
    for path in (paths := ["a b/1.jpg", "b/1.jpg"]):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).touch()
    rows = [row[1:] for row in read_image_list(written(tmp_path, text))]
    assert rows == list(zip(paths, people, strict=True))


def test_a_name_after_many_bare_paths_is_not_passed_over(tmp_path):
    with pytest.raises(InputError, match="line 201"):
        list(read_image_list(written(tmp_path, "a/1.jpg,\n" * 200 + "b/1.jpg,Ann")))


def test_odd_names_and_labels_that_mean_nobody(tmp_path):
    text = '#1/x.jpg copy.jpg\tal\n"y.jpg","King; Ada"\nz.jpg,-1\nw.jpg,#N/A'
    expected = [("#1/x.jpg copy.jpg", "al"), ("y.jpg", "King; Ada"), ("z.jpg", ""), ("w.jpg", "")]
    assert [row[1:] for row in read_image_list(written(tmp_path, text))] == expected


@pytest.mark.parametrize("text", ["x.png,Ada King", "x.png\tAda King", 'x.png "Ada King"', "Ada King;x.png"])
def test_a_name_may_hold_spaces(tmp_path, text):
    assert [row[1:] for row in read_image_list(written(tmp_path, text))] == [("x.png", "Ada King")]


@pytest.mark.parametrize(
    "text",
    [
        f"a b/1.jpg {INTERLEAVED}",
        f"a b/1.jpg {INTERLEAVED} 0.99",
        f"a b/1.jpg {PLANAR}",
        f"a b/1.jpg 17 {INTERLEAVED}",
        f"a b/1.jpg {INTERLEAVED} 80 70 170 190",
        f"a b/1.jpg 80 70 170 190 {INTERLEAVED}",
        f"file;x1;y1\na b/1.jpg;{INTERLEAVED.replace(' ', ';').replace('.', ',')}",
        f"a b/1.jpg\t{INTERLEAVED}",
        f" a b\\1.jpg {PLANAR} 1 2 2 3\r\n",
        f"0\ta b/1.jpg\t7\t0\t0\t9\t9\t{PLANAR.replace(' ', TAB)}",
    ],
)
def test_a_list_of_landmarks_however_it_was_saved(tmp_path, text):
    assert [row[1:] for row in read_landmarks(written(tmp_path, text))] == [
        ("a b/1.jpg", list(map(float, INTERLEAVED.split())))
    ]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_image_list, "path,person\n", "names no photo"),
        (read_image_list, "a/1.jpg Ada King", "line 1: .* Quote a name"),
        (read_image_list, "a/1.jpg 1\na/2 1", "line 2: .* ending"),
        (read_image_list, "a/1 1\na/2.jpg 1", "line 1: .* ending"),
        (read_image_list, "a.jpg 1\né.jpg 1".encode("cp1252"), "line 2: is not UTF-8"),
        (read_landmarks, "a.jpg 1 2 3 4", "line 1: .* five landmarks"),
        (read_landmarks, f"a.jpg {INTERLEAVED.replace('146', 'nan')}", "line 1"),
        (read_landmarks, "a.jpg 146 116 108 110 118 135 138 160 108 154", "do not form faces"),
        (read_image_list, ",path,person\n0,a.jpg,7\n1,b.jpg,", "line 3: .* the same cells as in line 2"),
    ],
)
def test_a_wrong_list_is_explained(tmp_path, read, text, message):
    with pytest.raises(InputError, match=message):
        list(read(written(tmp_path, text)))
