import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.datasets import MAGIC, encode, face_records, people_folder, picture, write_records
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.formats.recordio import HEADER, frame, parse_record, write_recordio
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.prepare.pack import pack
from svface.pipelines.runtime.errors import InputError

pytestmark = pytest.mark.quick


def assert_same_files(found, expected):
    for name in "train.rec", "train.idx":
        assert (found / name).read_bytes() == (expected / name).read_bytes()


def test_pack_skips_what_is_corrupt_and_keeps_labels_dense(tmp_path):
    people = people_folder(tmp_path / "people")
    (people / "nobody").mkdir()
    (people / "nobody/0.jpg").write_bytes(b"junk")
    (people / "loose.jpg").touch()
    packed = pack(people, tmp_path / "out")
    assert (packed.images, packed.identities) == (12, 4)
    assert "loose.jpg" in packed.skipped[0] and "nobody/0.jpg: not a JPEG" in packed.skipped[1]
    assert (tmp_path / "out/property").read_text() == "4,32,32\n"
    assert_same_files(tmp_path / "out", write_records(tmp_path / "expected", face_records()))


@pytest.mark.parametrize("layout", ["flat", "split_records"])
def test_the_bytes_equal_mxnets(real_data, tmp_path, layout):
    original = real_data / "formats/recordio" / layout
    records = open_dataset([original]).records(np.arange(12))
    write_recordio(tmp_path, [(record.label, record.read()) for record in records])
    assert_same_files(tmp_path, original)


@given(st.integers(0, 2**24), st.lists(st.just(MAGIC) | st.binary(max_size=8)).map(b"".join))
def test_any_record_comes_back(label, file):
    stored = frame(HEADER.pack(0, label, 0, 0) + file)
    assert parse_record(stored + b"next") == (label, file, len(stored))


def test_other_formats_become_png(tmp_path):
    (tmp_path / "people/Ann").mkdir(parents=True)
    (tmp_path / "people/Ann/0.bmp").write_bytes(encode(picture(0), "BMP"))
    pack(tmp_path / "people", tmp_path / "out")
    file = open_dataset([tmp_path / "out"]).records(np.array([0]))[0].read()
    assert file.startswith(b"\x89PNG") and (decode_image(file) == picture(0)).all()


def test_a_refusal_leaves_nothing_written(tmp_path):
    people = people_folder(tmp_path / "people")
    with pytest.raises(InputError, match="already exists"):
        pack(people, people / "person_000")
    with pytest.raises(InputError, match="no usable image"):
        pack(people / "person_000", tmp_path / "out")
    with pytest.raises(InputError, match="not 16,777,217"):
        write_recordio(tmp_path / "out", [*face_records(), (2**24 + 1, b"")])
    assert list(tmp_path.iterdir()) == [people] and len(list((people / "person_000").iterdir())) == 3


def test_names_from_a_newer_release_are_refused(tmp_path):
    write_recordio(tmp_path, face_records())
    (tmp_path / "identities.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match="Upgrade svface"):
        open_dataset([tmp_path], ["Ann"])
