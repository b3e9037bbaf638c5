"""`pack` and `inspect` on several sets, into plain folders, and across ranks."""

import csv
import json
import signal
import sys
from functools import partial
from unittest import mock
from urllib.parse import unquote

import pytest

from support.cleaning import write_files
from support.datasets import encode, picture, write_records
from support.images import names_in
from support.processes import run
from support.training import run_all
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.formats.recordio import write_recordio
from svface.pipelines.data.photos.image_set import ImageSet
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.inference import passes
from svface.pipelines.prepare import scan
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
    data, decoded = write_records(tmp_path / "set", records), []
    several = [data, write_records(tmp_path / "more", records[:2])]
    packed, found = run_all(
        2, partial(pack, several, tmp_path / "ranks", None), partial(inspect_data, data, None)
    )
    assert found.value == inspect_data(data) and (found.value.images, found.value.broken) == (299, 1)

    monkeypatch.setattr(passes, "LONG_WORK", 100)
    monkeypatch.setattr(scan, "IMAGES_PER_BLOCK", 128)
    monkeypatch.setattr(scan, "decode_image", lambda file: decoded.append(file) or decode_image(file))
    with pytest.raises(Stopped):
        inspect_data(data, job=Job(should_stop=lambda: len(decoded) >= 256))
    assert inspect_data(data) == found.value and len(decoded) == 301  # the junk again, for its cause

    reads, read = [], ImageSet.read
    monkeypatch.setattr(ImageSet, "read", lambda images, at: reads.append(at) or read(images, at))
    assert pack(several, tmp_path / "out") == packed.value and len(reads) == 302
    assert (tmp_path / "out/train.rec").read_bytes() == (tmp_path / "ranks/train.rec").read_bytes()


KILLED_PACK = """
import itertools, os, signal
from svface.launcher.cli import main
from svface.pipelines.prepare import scan
decode, count = scan.decode_image, itertools.count()
scan.decode_image = lambda file: decode(file) if next(count) < 1100 else os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def pack_counting(data, out, job):
    """Return the result, and how many images the ranks have read and decoded together."""
    with (
        mock.patch.object(ImageSet, "read", autospec=True, side_effect=ImageSet.read) as read,
        mock.patch.object(scan, "decode_image", wraps=decode_image) as decode,
    ):
        packed = pack(data, out, None, job)
    return packed, *map(sum, zip(*job.gather((len(read.mock_calls), len(decode.mock_calls))), strict=True))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_pack_resumes_on_any_ranks_and_decodes_each_image_once(tmp_path, ranks):
    files = {f"{number // 100:02}/{number:04}.jpg": FILES[number % 6] for number in range(2100)}
    data, out = write_files(tmp_path / "set", files), tmp_path / "out"
    killed = run([sys.executable, "-c", KILLED_PACK, "pack", data, out], tmp_path)
    assert killed.returncode == -signal.SIGKILL and not out.exists()

    resumed, fresh = run_all(ranks, *(partial(pack_counting, data, each) for each in (out, tmp_path / "new")))
    reads = 2100 + (ranks - 1) * scan.IMAGES_PER_BLOCK  # rank 0 copies what rank 1 has decoded
    assert resumed.value[1:] == (reads, 2100 - scan.IMAGES_PER_BLOCK) and fresh.value[1:] == (reads, 2100)
    assert [each.read() for each in open_dataset([out])] == list(files.values())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "out", "set"]


def test_an_error_in_writing_ends_all_ranks(sets, tmp_path):
    (outcome,) = run_all(2, partial(pack, sets, tmp_path / "out", None))
    assert "--same-names" in str(outcome.error) and not (tmp_path / "out").exists()
