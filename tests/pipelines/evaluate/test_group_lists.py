import pytest

from svface.pipelines.evaluate.formats.group_lists import read_groups
from svface.pipelines.runtime.errors import InputError

PEOPLE = ["Anna Lee", "Anna Lee", "King, Ada", "José", "007"]
NAMES = [f"{person}/{number}.jpg" for number, person in enumerate(PEOPLE)]
EXPECTED = ["East Asia", "East Asia", "Europe", "Europe", "East Asia"]
ROWS = [("Anna Lee", "East Asia"), ("King, Ada", "Europe"), ("José", "Europe"), ("007", "East Asia")]


def table(rows, separator, title="", end="\n"):
    quoted = ([f'"{cell}"' if separator in cell else cell for cell in row] for row in rows)
    return title + "".join(separator.join(row) + end for row in quoted)


FORMS = {
    "commas": table(ROWS, ","),
    "tabs and a title": table(ROWS, "\t", "Our test people\n\nperson\tgroup\n"),
    "a spreadsheet's": "\ufeff" + table(ROWS, ";", "Name;Region\r\n", ";;\r\n") + ";;;\r\n",
    "quoted, with spaces": table(ROWS, " "),
    "spaces": "".join(f"{person} {group}\n" for person, group in ROWS),
    "the group first": table([row[::-1] for row in ROWS], ","),
    "pandas' index": table([(str(at + 7), *row) for at, row in enumerate(ROWS)], ",", ",person,region\n"),
    "more columns": table([(*row, "31") for row in ROWS], ",", "person,Group,age\n"),
    "other spellings": 'anna lee,East Asia\n"KING, ADA",Europe\nJose\u0301,europe\n7,east asia\n',
    "paths": table(zip(NAMES, EXPECTED, strict=True), ","),
    "paths with spaces": "".join(f"{name} {group}\n" for name, group in zip(NAMES, EXPECTED, strict=True)),
    "bare file names": table([(f"{at}.jpg", group) for at, group in enumerate(EXPECTED)], ","),
    "whole paths": table(
        [("C:\\t\\" + n.replace("/", "\\"), g) for n, g in zip(NAMES, EXPECTED, strict=True)], ";"
    ),
    "a path beside its person": table(zip(NAMES, PEOPLE, EXPECTED, strict=True), ",", "path,person,group\n"),
}


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
def test_a_list_gives_the_same_however_it_is_saved(tmp_path, caplog, form):
    (file := tmp_path / "groups.csv").write_bytes(FORMS[form].encode())
    assert read_groups(file, NAMES, PEOPLE) == EXPECTED and not caplog.text


def test_what_is_left_out_is_named_and_a_photos_row_wins(tmp_path, caplog):
    (file := tmp_path / "g.csv").write_text(
        "Anna Lee,bare\nAnna Lee/1.jpg,masked\nBen,bare\nJosé,N/A\n007,\n"
    )
    assert read_groups(file, NAMES, PEOPLE) == ["bare", "masked", "", "", ""]
    assert "line 3: 'Ben bare'" in caplog.text and "no group to 3 of 5" in caplog.text


def test_north_america_is_a_group(tmp_path):
    (file := tmp_path / "g.csv").write_text("Anna Lee,NA\nJosé,EU\n")
    assert read_groups(file, NAMES, PEOPLE) == ["NA", "NA", "", "EU", ""]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "names no person"),
        ("Ben,a\n", "such ones as 'Anna Lee'"),
        ("José\n007\n", "and its group"),
        ("José,a\nJosé,b\n", "line 2: puts José in 'b', and line 1 in 'a'"),
        ("person,sex,age\nJosé,m,31\n", "title one `group`"),
    ],
)
def test_an_ambiguous_list_is_refused(tmp_path, text, said):
    (file := tmp_path / "g.csv").write_text(text)
    with pytest.raises(InputError, match=said):
        read_groups(file, NAMES, PEOPLE)
