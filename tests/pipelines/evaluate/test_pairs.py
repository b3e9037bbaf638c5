import contextlib
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.datasets import encode, picture
from support.models import pairs_bin
from svface.pipelines.evaluate.formats.pair_lists import read_pair_list
from svface.pipelines.evaluate.protocols.pairs import load_pairs
from svface.pipelines.runtime.errors import InputError

LFW = [["2", "1"], ["Zoë", "1", "2"], ["Zoë", "1", "Bo", "12"], ["Bo", "12", "3.0"], ["Bo", "3", "Zoë", "2"]]
LFW_IMAGES = ["Zoë_0001", "Zoë_0002", "Zoë_0001", "Bo_0012", "Bo_0012", "Bo_0003", "Bo_0003", "Zoë_0002"]
LFW_PATHS = [f"{name[:-5]}/{name}.jpg" for name in LFW_IMAGES]
CALFW = [["a 1.jpg", "7"], ["a_2.jpg", "7"], ["a_2.jpg", "0"], ["b_1.jpg", "0"]]


def text(rows, separator="\t"):
    return "\n".join(separator.join(row) for row in rows)


def write_images(folder, paths):
    for number, path in enumerate(sorted(set(paths))):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(encode(picture(number)))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("lists") / "pairs.txt"


@given(
    separator=st.sampled_from(["\t", " ", "   ", ",", ", ", ";"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from(["", "name same_person\n", "Pairs of 2024\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    padding=st.integers(0, 2),
    quote=st.sampled_from(["", '"']),
)
def test_lists_as_people_save_them(file, separator, newline, title, encoding, padding, quote):
    for rows, paths, same in [
        (LFW, LFW_PATHS, [True, False] * 2),
        (CALFW, [row[0] for row in CALFW], [True, False]),
    ]:
        saved = [[f"{quote}{cell}{quote}" for cell in row] + [""] * padding for row in [*rows, []]]
        file.write_text(title + text(saved, separator), encoding=encoding, newline=None)
        file.write_bytes(file.read_bytes().replace(b"\n", newline.encode()))
        listed = read_pair_list(file)
        assert ([image.path for image in listed.images], listed.same) == (paths, same)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (LFW[:-1], "line 1: announces 2 pairs of each kind, but 2 genuine and 1 impostor"),
        ([*LFW[:2], ["Bo", "one", "2"], *LFW[3:]], "line 3: found 'Bo one 2'"),
        ([["Ann", "Bo"], ["Bo", "Cy"]], "line 1: this is not the start"),
        ([], "line 1: this is not the start"),
        ([*CALFW, ["a\0.jpg", "0"]], "line 5: is not UTF-8 text"),
        (CALFW[:-1], "line 3: has no partner"),
        (CALFW[1:], "line 2: .*label 7"),
        ([["a.jpg"], *CALFW], "line 1: found 'a.jpg'"),
    ],
)
def test_a_wrong_list_names_its_line(file, rows, message):
    file.write_text(text(rows), encoding="utf-8")
    with pytest.raises(InputError, match=f"pairs.txt, {message}"):
        load_pairs(file)


@given(st.sampled_from([LFW, CALFW]), st.integers(0, 60), st.binary(max_size=3))
def test_damage_gives_a_result_or_a_message(file, rows, at, junk):
    whole = text(rows).encode()
    file.write_bytes(whole[:at] + junk + whole[at + 1 :])
    with contextlib.suppress(InputError):
        listed = read_pair_list(file)
        assert len(listed.images) == 2 * len(listed.same)


@pytest.mark.quick
def test_a_list_finds_each_image_once_and_names_a_missing_one(tmp_path):
    (tmp_path / "pairs.txt").write_text(text(LFW), encoding="utf-8")
    write_images(tmp_path / "faces", LFW_PATHS)
    (tmp_path / "faces/Bo/Bo_0003.jpg").rename(tmp_path / "faces/Bo/Bo_0003.png")
    pairs = load_pairs(tmp_path / "pairs.txt", tmp_path / "faces")
    assert len(pairs.images) == 4
    assert [Path(pairs.images.describe(i)).stem for i in pairs.pairs.flat] == LFW_IMAGES
    assert pairs.folds.tolist() == [0, 0, 1, 1]

    (tmp_path / "faces/Bo/Bo_0012.jpg").unlink()
    with pytest.raises(InputError, match=r"(?s)pairs\.txt: 1 of 4 images.*line 3, .*Bo_0012\.jpg"):
        load_pairs(tmp_path / "pairs.txt", tmp_path / "faces")


def test_genuine_pairs_listed_first_are_dealt_over_the_folds(tmp_path):
    rows = [["a.jpg", "1"], ["b.jpg", "1"]] * 20 + [["a.jpg", "0"], ["c.jpg", "0"]] * 20
    (tmp_path / "pairs.txt").write_text(text(rows))
    write_images(tmp_path, [row[0] for row in rows])
    assert load_pairs(tmp_path / "pairs.txt").folds.tolist() == [i // 2 for i in range(20)] * 2


def test_a_bin_keeps_its_order_and_shares_repeated_images(tmp_path):
    pixels, same = pairs_bin(tmp_path / "set.bin", pairs=22)
    pairs = load_pairs(tmp_path / "set.bin")
    assert len(pairs.images) == 23
    np.testing.assert_array_equal([pairs.images.pixels(i) for i in pairs.pairs.flat], pixels)
    assert pairs.same.tolist() == same
    assert np.bincount(pairs.folds).tolist() == [3, 3, *[2] * 8]


@pytest.mark.parametrize(
    ("same", "message"),
    [
        ([True, False] * 5, r"image 5 \(pair 2\)"),
        ([True] * 10, "0 impostor"),
        ([True, False] * 2, "10 folds"),
    ],
)
def test_an_unusable_bin_fails_when_it_is_loaded(tmp_path, same, message):
    images = [encode(picture(i)) for i in range(2 * len(same))]
    images[5] = images[5][:300]
    (tmp_path / "set.bin").write_bytes(pickle.dumps((images, same)))
    with pytest.raises(InputError, match=message):
        load_pairs(tmp_path / "set.bin")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.bin: cannot be read"):
        load_pairs(tmp_path / "absent.bin")


@pytest.mark.parametrize(("name", "images"), [("LFW", 7701), ("CPLFW", 5984)])
def test_the_published_lists(real_data, name, images):
    listed = read_pair_list(real_data / "formats" / f"pairs_{name}.txt")
    assert (len(listed.same), sum(listed.same), listed.folds) == (6000, 3000, 10)
    assert len({image.path for image in listed.images}) == images


def test_a_real_list_and_its_bin_agree(real_data):
    packed = load_pairs(real_data / "lfw/dev.bin")
    listed = load_pairs(real_data / "lfw/pairs.txt", real_data / "lfw/test")
    assert len(listed.images) == 1549
    assert list(map(listed.images.read, range(1549))) == list(map(packed.images.read, range(1549)))
    for field in ("pairs", "same", "folds"):
        np.testing.assert_array_equal(getattr(listed, field), getattr(packed, field))


def test_the_first_pair_is_no_title_whatever_its_format(file):
    file.write_text("a.tif 1\nb.ppm 1\nc.jpg 0\nd.jpg 0\n")
    assert read_pair_list(file).same == [True, False]
