import contextlib
import hashlib
import os
import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from svface.pipelines.data.formats.bin_file import MAX_BYTES, read_bin
from svface.pipelines.runtime.errors import InputError

IMAGE_FORMS = [
    bytes,
    bytearray,
    lambda image: np.frombuffer(image, np.uint8),
    lambda image: np.frombuffer(image, np.uint8).reshape(-1, 1).copy(),
]
LABEL_FORMS = [
    list,
    lambda same: list(map(float, same)),
    *(partial(np.array, dtype=kind) for kind in (bool, int, np.int8, np.float32, float)),
    *(lambda same, kind=kind: list(np.array(same, kind)) for kind in (bool, np.float32, float)),
]
forms = st.tuples(st.sampled_from(IMAGE_FORMS), st.sampled_from(LABEL_FORMS), st.integers(2, 5))


def dump(images, same, form):
    image_form, label_form, protocol = form
    return pickle.dumps(([image_form(image) for image in images], label_form(same)), protocol)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("bin") / "set.bin"


@settings(max_examples=200)
@given(st.lists(st.tuples(st.binary(), st.binary(), st.booleans()), min_size=1, max_size=4), forms)
def test_every_dialect_reads_back(file, pairs, form):
    images, same = [image for pair in pairs for image in pair[:2]], [pair[2] for pair in pairs]
    file.write_bytes(dump(images, same, form))
    read_images, read_same = read_bin(file)
    assert (read_images, read_same.tolist()) == (images, same)


def test_python_2_strings_are_bytes(file):
    file.write_bytes(b"\x80\x02](U\x02\xff\xd8U\x01\xe9e](\x88e\x86.")
    assert read_bin(file)[0] == [b"\xff\xd8", b"\xe9"]


@settings(max_examples=400)
@given(forms, st.data())
def test_damage_gives_a_result_or_a_message(file, form, data):
    whole = dump([b"\xff\xd8one", b"two"], [True], form)
    at = data.draw(st.integers(0, len(whole) - 1))
    file.write_bytes(whole[:at])
    with pytest.raises(InputError, match=r"set\.bin"):
        read_bin(file)
    file.write_bytes(whole[:at] + data.draw(st.binary(min_size=1, max_size=1)) + whole[at + 1 :])
    with contextlib.suppress(InputError):
        images, same = read_bin(file)
        assert len(images) == 2 * len(same)


@pytest.mark.quick
def test_code_is_refused_and_not_run(file, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file.write_bytes(pickle.dumps(([MakesFolder(), b""], [True])))
    with pytest.raises(InputError, match="mkdir, which is not data"):
        read_bin(file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps(([np.array([b"a"], object), b""], [True])), "other than bytes"),
        (pickle.dumps(([b"a", b"b", b"c"], [True])), "3 images for 1 pairs"),
        (pickle.dumps(([b"a", 10**12], [True])), "stored as int"),
        (pickle.dumps(([b"a", b"b"], ["no"])), "neither true nor false"),
        (pickle.dumps(([b"a", b"b"], [0.5])), "1 nor 0: 0.5"),
        (pickle.dumps(([np.ones(3), b"b"], [1.0])), "stored as ndarray"),
        (pickle.dumps({"images": []}), "dictionary"),
        (b"\x80\x02]r\xff\xff\xff\x0f.", "out of range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_contents_are_explained(file, content, cause):
    file.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_bin(file)


def test_the_size_limit(tmp_path):
    with (tmp_path / "huge.bin").open("wb") as sparse:
        sparse.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 2 GiB"):
        read_bin(tmp_path / "huge.bin")


@pytest.mark.parametrize("name", ["python2", "bytes", "ndarray"])
def test_real_files(real_data, name):
    images, same = read_bin(real_data / "formats" / "bin" / f"{name}.bin")
    assert hashlib.sha256(b"".join(images)).hexdigest().startswith("a7d6914b83fe4353")
    assert same.tolist() == [True, False] * 10
