import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support.datasets import encode, picture
from support.images import names_in
from svface.pipelines.data.photos.images import CorruptImage, check_header, decode_image, resize
from svface.pipelines.runtime.errors import InputError

pytestmark = pytest.mark.quick

IMAGE = picture(0)[:24]
FILES = {
    format: encode(IMAGE, format)
    for format in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "JPEG2000", "AVIF")
}


@pytest.mark.parametrize("format", FILES)
def test_pixels_and_size_equal_pillows(format):
    expected = np.array(Image.open(io.BytesIO(FILES[format])).convert("RGB"))
    np.testing.assert_allclose(decode_image(FILES[format]), expected, atol=1)
    assert check_header(FILES[format]) == (24, 32)


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = encode(np.rot90(IMAGE).copy(), exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(decode_image(stored), IMAGE, atol=6)


def test_a_thumbnail_is_not_taken_for_the_image():
    thumbnail = encode(picture(1, side=8))
    file = b"\xff\xd8\xff\xe5" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + FILES["JPEG"][2:]
    assert check_header(file) == (24, 32)
    with pytest.raises(CorruptImage, match="cut short"):
        check_header(file[:-20])


@pytest.mark.parametrize(("file", "cause"), [(b"", "empty"), (b"<html>404</html>", "not a JPEG")])
def test_the_cause_is_named(file, cause):
    with pytest.raises(CorruptImage, match=cause):
        decode_image(file)


def test_too_many_pixels_are_refused_from_the_header():
    jpeg = bytearray(FILES["JPEG"])
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    for file in bytes(jpeg), b"P6 60000 60000 255 ":
        with pytest.raises(CorruptImage, match="limit of 128,000,000"):
            decode_image(file)


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "GIF", "JPEG2000", "AVIF"]), st.floats(0, 0.95))
def test_a_cut_file_is_refused(format, share):
    with pytest.raises(CorruptImage):
        decode_image(FILES[format][: int(share * len(FILES[format]))])


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(list(FILES)), st.integers(0, 200), st.integers(1, 255))
def test_a_flipped_byte_gives_a_picture_or_a_cause(format, at, bits):
    file = bytearray(FILES[format])
    file[at % len(file)] ^= bits
    try:
        image = decode_image(bytes(file))
    except CorruptImage:
        return
    assert image.dtype == np.uint8 and image.shape[2] == 3


def test_shrinking_does_not_alias():
    stripes = np.zeros((96, 96, 3), np.uint8)
    stripes[:, ::3] = 255
    np.testing.assert_allclose(resize(stripes, 32)[:, 1:-1], 85, atol=1)


def test_folders_as_they_are(tmp_path):
    wanted = ["a/José 王, 1.jpg", "a/deep/2.PNG", "b.JPEG"]
    for name in *wanted, "._b.jpg", "__MACOSX/a/x.jpg", "Thumbs.db", ".git/x.jpg", "a/.DS_Store":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "a/deep")
    assert names_in(tmp_path) == [*wanted, "link/2.PNG"]
    with pytest.raises(InputError, match="absent"):
        names_in(tmp_path / "absent")
