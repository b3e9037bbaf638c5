"""Every layout of a pair list gives the same pairs, in the right folds."""

import contextlib
import csv
import io
import logging
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.datasets import encode, face_records, picture, write_records
from svface.pipelines.data.formats.bin_file import read_bin, write_bin
from svface.pipelines.evaluate.formats.pair_lists import read_pair_list
from svface.pipelines.evaluate.protocols.pairs import load_pairs, pair_results, read_pairs
from svface.pipelines.prepare.pack_pairs import pack_pairs
from svface.pipelines.runtime.errors import InputError

TWO = ["a/1.jpg", "a/2.jpg", "a/1.jpg", "b/1.jpg"], [True, False]
BFW = "fold,p1,p2,label,id1,id2,att1,att2,vgg16"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("lists") / "pairs.txt"


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "svface")
    return caplog


def read(file, text):
    file.write_bytes(text.encode())
    return read_pair_list(file)


def pairs_of(listed):
    return [image.path for image in listed.images], listed.same


def rows_of(same):
    return "".join(f"{at}/1.jpg {at}/2.jpg {label}\n" for at, label in enumerate(same))


def write_images(folder, paths):
    for number, path in enumerate(dict.fromkeys(paths)):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(encode(picture(number, side=8)))


@pytest.mark.parametrize(
    "text",
    [
        "a/1.jpg a/2.jpg 1\na/1.jpg b/1.jpg 0",
        "\ufeffimg1,img2,same\r\na\\1.jpg,a\\2.jpg,TRUE,,\r\n,,,,\r\na\\1.jpg,b\\1.jpg,FALSE,,\r\n",
        "image 1 image 2 label\na/1.jpg   a/2.jpg   same\n# a note\na/1.jpg\t\tb/1.jpg\t\tdifferent",
        "1 a/1.jpg a/2.jpg\n0 a/1.jpg b/1.jpg",
        "a/1.jpg;a/2.jpg;1,0\na/1.jpg;b/1.jpg;-1,0",
        "a/1.jpg a/2.jpg 1.000\na/1.jpg b/1.jpg 0.000000000000000000e+00",
        "0,1,2\na/1.jpg, a/2.jpg, 1.0\na/1.jpg, b/1.jpg, 0.0",
        ",left,right,y\n7,a/1.jpg,a/2.jpg,1\n8,a/1.jpg,b/1.jpg,0",
        "a/1.jpg,a/2.jpg,1,0.83\na/1.jpg,b/1.jpg,0,0.11",
        "sep=;\nnote;p1;p2;checked;Is same\n;a/1.jpg;a/2.jpg;0;1\nhard;a/1.jpg;b/1.jpg;;0",
        '"p1" "p2" "seen" "label"\n"1" "a/1.jpg" "a/2.jpg" 0 1\n"2" "a/1.jpg" "b/1.jpg" 1 0',
        f",{BFW}\n0,1,a/1.jpg,a/2.jpg,1,0,0,x,x,0.8\n1,1,a/1.jpg,b/1.jpg,0,0,1,x,x,",
    ],
)
def test_a_pair_a_row_however_it_was_saved(file, text):
    assert pairs_of(read(file, text)) == TWO


paths = st.from_regex(r"[a-zé李]([a-zé李,;'_-]| [a-z]){0,6}/[0-9]\.(jpg|PNG)", fullmatch=True).filter(
    lambda path: not path.startswith(("true ", "false "))
)


@given(st.lists(st.tuples(paths, paths, st.booleans()), min_size=1, max_size=4), st.sampled_from(",;\t "))
def test_paths_may_hold_spaces_and_separators(file, rows, separator):
    expected = [path for row in rows for path in row[:2]], [row[2] for row in rows]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("one", "other", "same"), *rows])
    assert pairs_of(read(file, text.getvalue())) == expected
    assert pairs_of(read(file, "\n".join(f"{a} {b} {same:d}" for a, b, same in rows))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg b.jpg\nc.jpg d.jpg", "line 1: .*`path1 path2 label`"),
        ("a.jpg b.jpg c.jpg 1", "line 1: .*two paths and no more"),
        ("a.jpg b.jpg 1\nc.jpg d.jpg 2", "line 2: .*in the place of '2'"),
        ("a.jpg,b.jpg,1\nc.jpg,d.jpg,#REF!", "line 2: .*'#REF!' stands for a missing value"),
        ("a.jpg,b.jpg,1\n#REF!,d.jpg,0", "line 2: .*missing value"),
        ("a.jpg b.jpg 1\nc.jpg d.jpg", "line 2: .*the same cells as in line 1"),
        ("a.jpg b.jpg 0\nc.jpg d.jpg -1", "line 2: .*not both"),
        ("a.jpg b.jpg 1 1\nc.jpg d.jpg 1 0", "line 1: cells 3 and 4 could both be the label"),
        (f"{BFW}\n1,a.jpg,b.jpg,,0,0,x,x,0.8", "line 2: .*in the place of ''"),
        (f"{BFW}\n,a.jpg,b.jpg,1,0,0,x,x,0.8", "line 2: .*its fold"),
    ],
)
def test_a_wrong_table_names_its_line(file, text, message):
    with pytest.raises(InputError, match=f"pairs.txt, {message}"):
        read(file, text)


@given(
    st.sampled_from([rows_of([1, 0, 1]), f"{BFW}\n1,a.jpg,b.jpg,1,0\n2,a.jpg,c.jpg,0,1", "A 1 2\nA 1 B 2"]),
    st.integers(0, 80),
    st.text('",;\t \n#1-.a\xa0', max_size=3),
)
def test_damage_gives_a_result_or_a_message(file, text, at, junk):
    with contextlib.suppress(InputError):
        listed = read(file, text[:at] + junk + text[at + 1 :])
        assert len(listed.images) == 2 * len(listed.same) == 2 * len(listed.fold_of)


def test_lfws_rows_may_be_indented(file):
    assert read(file, "\tAnn 1 2\n  Ann 1 Bo 2").same == [True, False]


def test_a_damaged_first_pair_is_not_dropped_in_silence(file, said):
    assert read(file, "Ann l 2\nAnn 1 Bo 2").same == [False]
    assert "line 1: 'Ann l 2' is taken for a title" in said.text


@pytest.mark.parametrize(
    ("same", "folds", "how"),
    [
        ([1, 1, 0] * 5 + [1, 0, 0] * 5, [at // 3 for at in range(30)], "consecutive tenths"),
        (
            [1] * 20 + [0] * 10,
            [at // 2 for at in range(20)] + list(range(10)),
            "a tenth of its genuine pairs",
        ),
    ],
)
def test_assumed_folds_are_named_and_hold_both_kinds(file, said, same, folds, how):
    assert read(file, rows_of(same)).fold_of.tolist() == folds
    assert "states no folds" in said.text and how in said.text


def test_a_table_keeps_its_folds_and_packs_into_even_ones(tmp_path, said):
    folds, same = [1, 2, 3, 4, 10] * 8, [1] * 20 + [0] * 20
    rows = [f"{fold},{at % 3}.jpg,{at % 4}.jpg,{same[at]},0,1,x,x,0.5" for at, fold in enumerate(folds)]
    (table := tmp_path / "bfw.csv").write_text("\n".join([BFW, *rows]))
    write_images(tmp_path, [f"{number}.jpg" for number in range(4)])
    pairs = load_pairs(table)
    assert pairs.folds.tolist() == [0, 1, 2, 3, 4] * 8 and not said.text
    figures = pair_results(np.eye(4), pairs, flip=False, pictures=False).figures
    assert (figures["folds"], figures["folds_assumed"]) == (5, False)

    pack_pairs(table, tmp_path / "bfw.bin")
    assert read_bin(tmp_path / "bfw.bin")[1].tolist() == [True, True, False, False] * 10
    assert "not ten equal ones" in said.text


def test_a_sorted_bin_and_swapped_labels_are_pointed_out(tmp_path, said):
    images = [b"a", b"b"] * 10 + [b"a", b"a"] * 10
    write_bin(tmp_path / "set.bin", images, [True] * 10 + [False] * 10)
    pairs = read_pairs(tmp_path / "set.bin")
    assert pairs.folds.tolist() == [at // 2 for at in range(20)] and "seems sorted by label" in said.text
    pair_results(np.eye(2), pairs, flip=False, pictures=False)
    assert "label 1 means one person" in said.text


def test_rfw_finds_its_groups_images(tmp_path):
    (listed := tmp_path / "txts/Asian/Asian_pairs.txt").parent.mkdir(parents=True)
    listed.write_text("m.0a\t1\t2\nm.0a\t1\tm.0b\t3\n" * 10)
    names = ["m.0a/m.0a_0001.jpg", "m.0a/m.0a_0002.jpg", "m.0b/m.0b_0003.jpg"]
    write_images(tmp_path / "data/Asian", names)
    pairs = load_pairs(listed)
    assert (pairs.names, pairs.pairs.tolist()) == (names, [[0, 1], [0, 2]] * 10)
    assert pairs.folds_assumed and pairs.folds.tolist() == [at // 2 for at in range(20)]


@pytest.fixture
def cfp(tmp_path):
    """Ten people, each with one frontal and one profile image, and a fold."""
    for pose in "frontal", "profile":
        names = [f"{person:03}/{pose}/01.jpg" for person in range(1, 11)]
        write_images(tmp_path / "Data/Images", names)
        rows = "".join(f"{at} ../Data/Images/{name}\n" for at, name in enumerate(names, start=1))
        (tmp_path / "Protocol").mkdir(exist_ok=True)
        (tmp_path / f"Protocol/Pair_list_{pose[0].upper()}.txt").write_text(rows)
    for split in "FF", "FP":
        for fold in range(1, 11):
            (folder := tmp_path / f"Protocol/Split/{split}/{fold:02}").mkdir(parents=True)
            (folder / "same.txt").write_text(f"{fold},{fold}\n")
            (folder / "diff.txt").write_text(f"i;j\r\n{fold};{fold % 10 + 1}\r\n")
    return tmp_path


@pytest.mark.parametrize(
    ("folder", "pose"),
    [
        ("", "profile"),
        ("Protocol", "profile"),
        ("Protocol/Split/FP", "profile"),
        ("Protocol/Split/FF", "frontal"),
    ],
)
def test_cfps_protocol_folder(cfp, folder, pose):
    pairs = load_pairs(cfp / folder)
    assert [pairs.names[at] for at in pairs.pairs[3]] == ["002/frontal/01.jpg", f"003/{pose}/01.jpg"]
    assert pairs.same.tolist() == [True, False] * 10 and pairs.folds.tolist() == [at // 2 for at in range(20)]


def test_cfp_packs_from_aligned_copies_and_names_its_faults(cfp):
    (cfp / "Data/Images").rename(aligned := cfp / "aligned")
    pack_pairs(cfp / "Protocol", cfp / "cfp.bin", aligned)
    assert read_bin(cfp / "cfp.bin")[0][3] == (aligned / "002/profile/01.jpg").read_bytes()
    with pytest.raises(InputError, match="aligned: is a folder"):
        read_pair_list(aligned)
    (cfp / "Protocol/Split/FP/04/same.txt").write_text("4,11\n")
    with pytest.raises(InputError, match=r"04/same\.txt, line 1: .* j in Pair_list_P\.txt"):
        read_pair_list(cfp)


def test_pairs_are_drawn_from_a_set_of_people(tmp_path):
    records = face_records(people=5, shots=4)[:-3]  # the last person has one image, and is in no pair
    person = {image: label for label, image in records}
    data = write_records(tmp_path / "set", records)
    assert pack_pairs(data, tmp_path / "dev.bin").pairs == 40  # of 24 genuine ones, 20 fill the folds
    images, same = read_bin(tmp_path / "dev.bin")
    pairs = list(zip(images[::2], images[1::2], strict=True))
    assert [person[a] == person[b] for a, b in pairs] == same.tolist() == [True, False] * 20
    assert len(set(map(frozenset, pairs))) == 40
    assert all(a != b for a, b in pairs) and {person[image] for image in images} == {0, 1, 2, 3}
    with pytest.raises(InputError, match="under 10 pairs of a kind"):
        pack_pairs(write_records(tmp_path / "few", records[:5]), tmp_path / "few.bin")


def test_the_images_may_be_records(tmp_path):
    records = face_records(people=2, shots=2)
    data = write_records(tmp_path / "set", records)
    (listed := tmp_path / "pairs.txt").write_text("0/0.jpg 0/1.jpg 1\n0/0.jpg 1/3.jpg 0\n" * 10)
    pack_pairs(listed, tmp_path / "pairs.bin", data)
    assert read_bin(tmp_path / "pairs.bin")[0] == [records[key][1] for key in (0, 1, 0, 3)] * 10


@pytest.mark.parametrize(("listed", "stored"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_find_their_file_however_they_are_stored(tmp_path, listed, stored):
    write_images(tmp_path, [unicodedata.normalize(stored, "Zoë.jpg"), "Bo.jpg"])
    text = unicodedata.normalize(listed, "Zoë.jpg Zoë.jpg 1\nZoë.jpg Bo.jpg 0\n" * 10)
    (tmp_path / "pairs.txt").write_text(text, encoding="utf-8")
    assert len(load_pairs(tmp_path / "pairs.txt").images) == 2


def test_lfws_list_in_other_layouts_keeps_its_pairs_and_folds(real_data, file):
    published = read_pair_list(real_data / "formats/pairs_LFW.txt")
    lines = (real_data / "formats/pairs_LFW.txt").read_text().splitlines()[1:]
    names, same = pairs_of(published)
    table = [f"{a}\t{b}\t{label:d}" for a, b, label in zip(names[::2], names[1::2], same, strict=True)]
    for rows in lines, table:
        listed = read(file, "\n".join(rows))
        assert pairs_of(listed) == (names, same) and listed.fold_of.tolist() == [
            at // 600 for at in range(6000)
        ]
    by_label = read(file, "\n".join(sorted(table, key=lambda row: row[-1])))
    assert by_label.fold_of.tolist() == [at // 300 for at in range(3000)] * 2
