"""Every reader of a text list, on files that are cut short or have a changed byte."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.datasets import write_records
from svface.pipelines.data.formats.rec_index import index_recordio
from svface.pipelines.data.photos.image_lists import read_image_list
from svface.pipelines.data.photos.landmark_lists import read_landmarks
from svface.pipelines.detect.labels import read_labels
from svface.pipelines.evaluate.formats.ijb_lists import read_ijb
from svface.pipelines.evaluate.formats.megaface_lists import read_distractors, read_labelled, read_noise
from svface.pipelines.runtime.errors import InputError

POINTS = "38 52 74 52 56 72 42 92 71 92"
FLAGGED = "38 52 0 74 52 0 56 72 0 42 92 0 71 92 0"


def ijb(file):
    return read_ijb(file.parent).names


# A file's name: its text, its reader, and how many entries that finds.
LISTS = {
    "train.idx": ("0\t0\n1\t36\n", lambda file: index_recordio(file.with_suffix(".rec")).rows, 2),
    "people.csv": ('path,person\na/1.jpg,Ada\n"b, c/2.jpg",Zoë\n', read_image_list, 2),
    "people.lst": ("0\t7.000000\ta/1.jpg\n1\t8.000000\tb/2.jpg\n", read_image_list, 2),
    "landmarks.txt": (f"a/1.jpg {POINTS}\nb/2.jpg {POINTS}\n", read_landmarks, 2),
    "wider.txt": ("a/1.jpg\n1\n4 5 60 70 0 0 0 0 0 0\nb/2.jpg\n0\n0 0 0 0 0 0 0 0 0 0\n", read_labels, 2),
    "retinaface.txt": (f"# a/1.jpg\n4 5 60 70 {FLAGGED} 0.9\n# b/2.jpg\n", read_labels, 2),
    "scrfd.txt": (f"# a/1.jpg 90 99\n4 5 60 70 {FLAGGED}\n4 5 60 70 1\n", read_labels, 1),
    "probes.txt": ("a/1.jpg\na/2.jpg\nb/1.jpg\n", lambda file: read_labelled(file)[0], 3),
    "probes.json": (
        '{"path": ["a/1.jpg", "a/2.jpg", "b/1.jpg"], "id": ["a", "a", "b"]}',
        lambda f: read_labelled(f)[0],
        3,
    ),
    "distractors.txt": ("x/1.jpg\nx/2 b.jpg\n", read_distractors, 2),
    "noise.txt": ("# noise\nx/1.jpg\n", lambda file: read_noise(file, ["x/1.jpg"], 3)[0].nonzero()[0], 1),
    "ijbc_face_tid_mid.txt": ("1.jpg 5 1\n2.jpg 6 2\n", ijb, 2),
    "ijbc_name_5pts_score.txt": (f"1.jpg {POINTS} 0.9\n2.jpg {POINTS} 0.8\n", ijb, 2),
    "ijbc_template_pair_label.txt": ("5 6 0\n5 5 1\n", ijb, 2),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("lists"), [(0, b"one"), (1, b"two")])


@pytest.mark.parametrize("name", LISTS)
@settings(max_examples=100)
@given(share=st.floats(0, 1, exclude_max=True), byte=st.binary(min_size=1, max_size=1))
def test_damage_gives_a_result_or_a_message(folder, name, share, byte):
    for each, (text, _, _) in LISTS.items():
        (folder / each).write_text(text, encoding="utf-8")
    file, (_, read, count) = folder / name, LISTS[name]
    assert len(list(read(file))) == count
    whole = file.read_bytes()
    at = int(share * len(whole))
    for damaged in whole[:at], whole[:at] + byte + whole[at + 1 :]:
        file.write_bytes(damaged)
        with suppress(InputError):
            assert len(list(read(file))) <= count + 1
