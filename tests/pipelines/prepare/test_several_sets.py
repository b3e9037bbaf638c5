"""`pack` and `inspect` on several sets, into plain folders, and across ranks."""

import csv
import json
from functools import partial
from urllib.parse import unquote

import pytest

from support.cleaning import write_files
from support.datasets import encode, picture, write_records
from support.images import names_in
from support.training import run_all
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.formats.recordio import write_recordio
from svface.pipelines.data.photos.image_set import ImageSet
from svface.pipelines.inference import passes
from svface.pipelines.prepare.inspect import inspect_data
from svface.pipelines.prepare.pack import pack
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.job import Job

FILES = [encode(picture(number)) for number in range(6)]


@pytest.fixture
def sets(tmp_path):
    return [
        write_files(tmp_path / "ours", {"Ann/0.jpg": FILES[0], "Ann/1.jpg": b"junk", "7/0.jpg": FILES[1]}),
        write_files(tmp_path / "more", {"Ann/0.jpg": FILES[2], "Bo/0.jpg": FILES[3]}),
        write_records(tmp_path / "vendor", [(7, FILES[4]), (8, FILES[5])]),
    ]


def people_of_files(folder):
    dataset = open_dataset([folder])
    return {each.read(): dataset.names()[each.label] for each in dataset}


@pytest.mark.quick
@pytest.mark.parametrize(("same_names", "second_ann"), [("join", "Ann"), ("separate", "Ann@more")])
def test_several_sets_become_one(svface, sets, tmp_path, same_names, second_ann):
    with pytest.raises(InputError, match=r"'Ann' is in both .*ours and .*more.*--same-names join"):
        svface("pack", *sets, "out")
    expected = dict(zip(FILES, ["Ann", "7", second_ann, "Bo", "7@vendor", "8"], strict=True))
    counts = {"images": 6, "identities": len(set(expected.values()))}
    for out, flags in ("out", []), ("plain", ["--folders"]):
        packed = svface("pack", *sets, out, "--same-names", same_names, *flags, "--json").json
        assert packed.items() >= counts.items() and "ours/Ann/1.jpg" in packed["skipped"][0]
        assert people_of_files(tmp_path / out) == expected
    assert names_in(tmp_path / "out") == [
        "7/0.jpg", "Ann/0.jpg", "more/Ann/0.jpg", "more/Bo/0.jpg", "vendor/7/0", "vendor/8/1",
    ]  # fmt: skip
    found = svface("inspect", *sets, "--same-names", same_names, "--json").json
    assert found.items() >= counts.items() and found["sets"] == dict.fromkeys(map(str, sets), 2)


def test_a_set_without_a_usable_image_is_named_among_others(svface, sets, tmp_path):
    empty = write_records(tmp_path / "broken", [(0, b"junk")])
    for words in ["inspect", sets[0], empty], ["pack", sets[0], empty, "out"]:
        with pytest.raises(InputError, match=r"broken: \w+ no usable image"):
            svface(*words)
    assert not (tmp_path / "out").exists()


def test_any_name_becomes_one_folder_within_the_output(tmp_path):
    names = ["../up", "..", "@eaDir", "a%2Fb", "a/b", "Zoë"]
    write_recordio(tmp_path / "set", enumerate(FILES), names)
    pack(tmp_path / "set", out := tmp_path / "a/plain", folders=True)
    assert list(map(unquote, map(people_of_files(out).get, FILES))) == names
    assert list(out.parent.iterdir()) == [out] and inspect_data(out).problems == []
    rows = csv.DictReader((out / ".sources.csv").read_text().splitlines())
    assert [(out / row["file"]).read_bytes() for row in rows] == FILES
    assert json.loads((out / ".packed.json").read_text()) == {"version": 1, "layout": "folders"}


def test_ranks_and_a_stop_change_nothing(tmp_path, monkeypatch):
    records = [(number % 9, b"junk" if number == 200 else FILES[number % 6]) for number in range(300)]
    data, decoded, pixels = write_records(tmp_path / "set", records), [], ImageSet.pixels
    several = [data, write_records(tmp_path / "more", records[:2])]
    packed, found = run_all(
        2, partial(pack, several, tmp_path / "ranks", None), partial(inspect_data, data, None)
    )
    assert found.value == inspect_data(data) and (found.value.images, found.value.broken) == (299, 1)

    monkeypatch.setattr(passes, "LONG_WORK", 100)
    monkeypatch.setattr(ImageSet, "pixels", lambda images, at: decoded.append(at) or pixels(images, at))
    with pytest.raises(Stopped):
        inspect_data(data, job=Job(should_stop=lambda: len(decoded) >= 256))
    assert inspect_data(data) == found.value and len(decoded) == 300

    reads, read = [], ImageSet.read
    monkeypatch.setattr(ImageSet, "read", lambda images, at: reads.append(at) or read(images, at))
    assert pack(several, tmp_path / "out") == packed.value and len(reads) == 302
    assert (tmp_path / "out/train.rec").read_bytes() == (tmp_path / "ranks/train.rec").read_bytes()
