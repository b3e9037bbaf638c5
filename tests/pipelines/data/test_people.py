"""Folders at the wrong level, and files of other kinds."""

import json

import numpy as np
import pytest
from PIL import Image

from support.datasets import encode, people_folder, picture
from support.images import names_in
from support.processes import run
from svface import InputError
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.open_images import open_images
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.data.photos.reading import Reading
from svface.pipelines.prepare.inspect import inspect_data
from svface.pipelines.prepare.pack import pack

pytestmark = pytest.mark.quick


@pytest.fixture
def splits(tmp_path):
    people_folder(tmp_path / "splits/train", people=4)
    people_folder(tmp_path / "splits/val", people=2)
    return tmp_path / "splits"


def test_a_folder_one_level_too_high_is_refused_unless_the_depth_is_stated(splits):
    with pytest.raises(InputError, match=f"give {splits}/train instead.*--person-depth 2.*--person-depth 1"):
        open_dataset([splits])
    found = inspect_data(splits, Reading(person_depth=1))
    assert found.identities == 2 and "--person-depth 2" in found.problems[0]


def test_at_its_depth_names_that_repeat_are_different_people(splits, tmp_path):
    (splits / "val/stray.jpg").touch()
    found = json.loads(run(["svface", "pack", splits, "out", "--person-depth", 2, "--json"], tmp_path).stdout)
    assert (found["images"], found["identities"]) == (18, 6)
    assert (
        "1 image(s) that are in no person's folder" in found["skipped"][0]
        and "val/stray.jpg" in found["skipped"][0]
    )
    assert inspect_data(splits, Reading(2)).problems == found["skipped"]
    assert open_dataset([splits], person_depth=1).num_classes == 2  # each depth has its own cached index
    names = open_dataset([splits], person_depth=2).sources[0].names()
    assert names == open_dataset([tmp_path / "out"]).sources[0].names() and names[4] == "val/person_000"


def test_the_first_releases_benchmarks_lack_the_sheet_of_an_aligned_set(tmp_path):
    for name in "a/1.jpg", "set/aligned.json", "set/sheet.jpg", "set/below/2.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    images = open_images(tmp_path, Reading().first_release())
    assert list(map(images.name, range(len(images)))) == ["a/1.jpg", "set/below/2.jpg"]


def test_one_subfolder_for_each_identity_is_no_nesting(tmp_path):
    for name in "ab":
        people_folder(tmp_path / name, people=1)
    assert inspect_data(tmp_path).problems == []


def test_every_file_is_read_or_counted(tmp_path, caplog):
    (person := tmp_path / "set/ann").mkdir(parents=True)
    for ending in "jpg", "avif", "gif", "jp2":
        Image.fromarray(picture(0)).save(person / f"1.{ending}")
    for name in "1.txt", "2.txt", "3.txt", "4.TXT", "1.cr2", "Thumbs.db":
        (person / name).touch()
    found, packed = inspect_data(person.parent), pack(person.parent, tmp_path / "out")
    assert (
        found.images
        == packed.images
        == len(open_dataset([person.parent]))
        == len(names_in(person.parent))
        == 4
    )
    texts, raw = found.problems
    assert "4 file(s) ending in .txt" in texts and "ann/1.cr2" in raw
    assert packed.skipped == found.problems and caplog.messages == found.problems * 2


@pytest.mark.parametrize("format", ["AVIF", "HEIF"])
def test_phone_formats_come_out_upright(format):
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()  # to write it
    exif, upright = Image.Exif(), picture(0, side=64)[:48]
    exif[0x0112] = 6
    stored = encode(np.rot90(upright).copy(), format, exif=exif.tobytes(), quality=95)
    assert np.abs(decode_image(stored) - upright.astype(int)).mean() < 4


def test_a_grey_jpeg_2000_of_16_bits_is_not_clipped():
    grey = picture(0)[..., 0]
    assert (decode_image(encode(grey.astype(np.uint16) * 257, "JPEG2000")) == grey[..., None]).all()
