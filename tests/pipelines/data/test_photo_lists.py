import pytest

from svface.pipelines.data.photo_lists import read_landmarks, read_people
from svface.pipelines.runtime.errors import InputError

INTERLEAVED, PLANAR = "1 2 3 4 5 6 7 8 9 10.5", "1 3 5 7 9 2 4 6 8 10.5"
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
        "0\t7.000000\ta, b/1.JPG",
        "1\ta, b/1.JPG\t7\t0\t0\t9\t9",
    ],
)
def test_a_list_of_people_however_it_was_saved(tmp_path, text):
    assert [row[1:] for row in read_people(written(tmp_path, text))] == [("a, b/1.JPG", "7")]


@pytest.mark.parametrize("text", ["x.png,Ada King", "x.png\tAda King", 'x.png "Ada King"', "Ada King;x.png"])
def test_a_name_may_hold_spaces(tmp_path, text):
    assert [row[1:] for row in read_people(written(tmp_path, text))] == [("x.png", "Ada King")]


@pytest.mark.parametrize(
    "text",
    [
        f"a b/1.jpg {INTERLEAVED}",
        f"a b/1.jpg {INTERLEAVED} 0.99",
        f"file;x1;y1\na b/1.jpg;{INTERLEAVED.replace(' ', ';').replace('.', ',')}",
        f"a b/1.jpg\t{INTERLEAVED}",
        f" a b\\1.jpg {PLANAR} 1 2 2 3\r\n",
        f"0\ta b/1.jpg\t7\t0\t0\t9\t9\t{PLANAR.replace(' ', TAB)}",
    ],
)
def test_a_list_of_landmarks_however_it_was_saved(tmp_path, text):
    assert [row[1:] for row in read_landmarks(written(tmp_path, text))] == [
        ("a b/1.jpg", [*range(1, 10), 10.5])
    ]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_people, "path,person\n", "names no photo"),
        (read_people, "a/1.jpg", "line 1: .* and its person"),
        (read_people, "a/1.jpg Ada King", "line 1: .* Quote a name"),
        (read_people, "a/1.jpg 1\na/2 1", "line 2: .* ending"),
        (read_people, "a/1 1\na/2.jpg 1", "line 1: .* ending"),
        (read_people, "é.jpg 1".encode("cp1252"), "not UTF-8"),
        (read_landmarks, "a.jpg 1 2 3 4", "line 1: .* five landmarks"),
        (read_landmarks, f"a.jpg {INTERLEAVED.replace('9', 'nan')}", "line 1"),
    ],
)
def test_a_wrong_list_is_explained(tmp_path, read, text, message):
    with pytest.raises(InputError, match=message):
        list(read(written(tmp_path, text)))
