"""WebDataset tars and Parquet, against the same records in RecordIO."""

import errno
import io
import json
import os
import pickle
import random
import resource
import subprocess
import tarfile
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet
import pytest

from support.datasets import face_records, people_folder, write_records
from support.images import names_in
from support.processes import run
from support.shards import members_of, write_parquet, write_shards, write_tar
from support.training import Run, assert_identical, configured, losses, run_all
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.formats.tar_members import members
from svface.pipelines.prepare.inspect import inspect_data
from svface.pipelines.prepare.pack import pack
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.outages import StorageUnavailable

RECORDS = face_records()
IMAGES = [image for _, image in RECORDS]
every_kind = pytest.mark.parametrize("ending", [".tar", ".tar.gz", ".parquet"])


def contents(path, exclude=()):
    dataset = open_dataset([path], exclude)
    return [(record.label, record.read()) for record in dataset]


def figures(path):
    found = inspect_data(path)
    return found.images, found.identities, found.problems


@pytest.mark.quick
@every_kind
def test_shards_are_inspected_and_packed_byte_for_byte(tmp_path, ending):
    folder = write_shards(tmp_path / "set", RECORDS, ending)
    assert figures(folder) == (12, 4, [])
    packed = pack(folder, tmp_path / "packed")
    assert (packed.images, packed.identities, packed.skipped) == (12, 4, [])
    assert contents(tmp_path / "packed") == RECORDS


def test_tars_train_as_recordio_does_and_resume(tmp_path):
    records = face_records(people=9, shots=4)
    tars, rec = write_shards(tmp_path / "tars", records), write_records(tmp_path / "rec", records)
    whole, cut = configured(tars, tmp_path / "whole"), configured(tars, tmp_path / "cut")
    staged = configured(tars, tmp_path / "cut", f"data.stage={tmp_path / 'stage'}")
    outcomes = run_all(
        2, Run(configured(rec, tmp_path / "run")), Run(whole), Run(cut, stop_at=3), Run(staged)
    )
    outcomes[2].error(Stopped)
    assert losses(whole.out) == losses(tmp_path / "run")
    assert_identical(whole.out, cut.out)


@pytest.mark.parametrize("ending", [".tar.gz", ".parquet"])
def test_training_on_a_stream_names_a_command_that_works(tmp_path, ending):
    shard = write_shards(tmp_path / "my set", RECORDS, ending, each=12) / f"faces-0000{ending}"
    with pytest.raises(InputError, match=f"`svface pack '{shard}' OUT`"):
        open_dataset([shard])
    assert json.loads(run(["svface", "pack", shard, "out", "--json"], tmp_path).stdout)["images"] == 12


@pytest.mark.parametrize("name", ["faces-{0000..0002}.tar", "faces-*.tar", "."])
def test_a_pattern_or_a_folder_is_one_set(tmp_path, name):
    write_shards(write_shards(tmp_path, RECORDS), RECORDS, ".tar.gz")  # as after gunzip --keep
    assert contents(tmp_path / name) == RECORDS and figures(tmp_path / name) == (12, 4, [])
    assert names_in(tmp_path / name) == [f"{n // 3}/{n}" for n in range(12)]


def test_a_part_of_a_set_or_a_mix_of_sets_is_not_taken_in_silence(tmp_path):
    write_shards(tmp_path, RECORDS)
    assert "one of 3 shards" in figures(tmp_path / "faces-0002.tar")[2][0]
    (tmp_path / "faces-0001.tar").rename(tmp_path / "held-0001.tar")
    with pytest.raises(InputError, match=r"several sets \(faces-0000.tar, held-0001.tar\)"):
        contents(tmp_path)
    with pytest.raises(InputError, match=r"missing, such as faces-0001\.tar"):
        contents(tmp_path / "faces-{0000..0002}.tar")
    assert "numbers suggest 3" in figures(tmp_path / "faces-*.tar")[2][0]


def test_an_archive_beside_folders_of_people_is_a_stray_file(tmp_path):
    write_shards(people_folder(tmp_path, people=2), RECORDS)
    assert figures(tmp_path)[:2] == (6, 2)
    assert len(names_in(write_shards(tmp_path / "person_000", RECORDS))) == 3


@every_kind
@pytest.mark.parametrize(
    ("label", "cause"), [(None, "no label"), ("x", "not a whole"), ("-1", "not a whole")]
)
def test_a_bad_label_costs_one_sample_which_is_named(tmp_path, ending, label, cause):
    records = [(label if n == 6 else str(own), image) for n, (own, image) in enumerate(RECORDS)]
    folder = write_shards(tmp_path / "set", records, ending)
    images, identities, (problem,) = figures(folder)
    assert (images, identities) == (11, 4) and cause in problem
    assert f"faces-0001{ending}, {'row 1' if ending == '.parquet' else '000006.jpg'}" in problem
    assert len(pack(folder, tmp_path / "packed").skipped) == 1
    assert contents(tmp_path / "packed") == RECORDS[:6] + RECORDS[7:]


@every_kind
def test_labels_that_are_all_text_are_names(tmp_path, ending):
    names = "Zo\N{ZERO WIDTH NON-JOINER}ë\N{NO-BREAK SPACE}0_17", "Nan", "Al Li", "7"
    folder = write_shards(tmp_path / "set", [(names[label], image) for label, image in RECORDS], ending)
    pack(folder, tmp_path / "packed")
    for path in tmp_path / "packed", *[folder] * (ending == ".tar"):
        assert contents(path) == RECORDS and contents(path, ["Al Li", "7"]) == RECORDS[:6]


@pytest.mark.parametrize("text", ["{}\n", " {}\r\n", "{}.0", "00{}", "\ufeff{}"])
def test_a_number_as_people_write_it(tmp_path, text):
    write_shards(tmp_path, [(text.format(10 * label), image) for label, image in RECORDS])
    assert contents(tmp_path, [30]) == RECORDS[:9]


@every_kind
@pytest.mark.parametrize("seed", range(12))
def test_a_cut_shard_is_named_and_the_rest_is_right(tmp_path, ending, seed):
    shard = write_shards(tmp_path / "set", RECORDS, ending) / f"faces-0001{ending}"
    data = shard.read_bytes()
    cut = random.Random(seed).randrange(len(data.rstrip(b"\0")) * 3 // 4)
    shard.write_bytes(data[: cut if seed % 3 else cut // 512 * 512])
    images, _, problems = figures(shard.parent)
    assert 7 <= images < 12 and all(shard.name in problem for problem in problems)
    assert "cut short" in problems[0]
    pack(shard.parent, tmp_path / "packed")
    assert [image for _, image in contents(tmp_path / "packed")] == IMAGES[: images - 2] + IMAGES[10:]


@pytest.mark.parametrize("end", [10, 12])
def test_the_zeros_of_an_unfinished_download_are_named(tmp_path, end):
    shard = write_tar(tmp_path / "faces.tar", members_of(RECORDS))
    with tarfile.open(shard) as archive:
        starts = [member.offset for member in archive.getmembers()[::2]] + [shard.stat().st_size]
    data = bytearray(shard.read_bytes())
    data[starts[2] : starts[end]] = bytes(starts[end] - starts[2])
    shard.write_bytes(data)
    images, _, (problem,) = figures(shard)
    assert images == 14 - end and f"{starts[end] - starts[2]:,} zero bytes" in problem


def test_a_label_too_large_for_recordio_makes_all_of_them_names(tmp_path):
    records = [(label if label < 3 else 20_000_000, image) for label, image in RECORDS]
    pack(write_shards(tmp_path / "set", records, ".tar.gz"), tmp_path / "packed")
    assert contents(tmp_path / "packed") == RECORDS
    assert contents(tmp_path / "packed", ["20000000"]) == RECORDS[:9]


def test_a_corrupt_header_costs_only_its_sample(tmp_path):
    shard = write_tar(tmp_path / "faces.tar", members_of(RECORDS))
    shard.write_bytes(shard.read_bytes().replace(b"000004.jpg", b"000009.jpg"))
    images, _, (lost, orphan) = figures(shard)
    assert images == 11 and "bytes are corrupt" in lost and "000004.cls" in orphan and "no image" in orphan


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("seed", range(5))
def test_members_are_those_that_tarfile_wrote(tmp_path, format, seed):
    pick, notes = random.Random(seed), []
    names = ["é" * pick.randrange(1, 70) + "/" + "n" * pick.randrange(1, 90) for _ in range(20)]
    written = [(name, pick.randbytes(pick.choice([0, 1, 511, 512, 513, 2000]))) for name in names]
    data = write_tar(tmp_path / "x.tar", written, format).read_bytes() * 2  # as `cat` joins two
    found = list(members(io.BytesIO(data).read, 1 << 20, notes.append))
    assert [(each.name, each.data) for each in found] == written * 2 and not notes
    assert all(data[each.offset :].startswith(each.data) for each in found)


def test_an_archive_from_the_tar_program_in_any_order(tmp_path):
    files = dict(members_of(RECORDS, folder="a.b/")) | {"a.b/._000000.jpg": b"Mac", "a.b/000000.json": b"{}"}
    (tmp_path / "a.b").mkdir()
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    order = sorted(files, key=lambda name: name[-3:], reverse=True)
    subprocess.run(["tar", "cf", "faces.tar", "--no-recursion", "a.b", *order], cwd=tmp_path, check=True)
    assert contents(tmp_path / "faces.tar") == RECORDS
    assert "not used: 1 .json" in figures(tmp_path / "faces.tar")[2][0]


def test_an_archive_of_folders_says_what_to_do(tmp_path):
    shard = write_tar(tmp_path / "people.tar", [(f"anna/{n}.jpg", image) for n, image in enumerate(IMAGES)])
    for attempt in lambda: contents(shard), lambda: pack(shard, tmp_path / "out"):
        with pytest.raises(InputError, match="Unpack an archive"):
            attempt()
    assert not (tmp_path / "out").exists()


def test_a_hugging_face_download_keeps_its_class_names(tmp_path):
    features = {"identity": {"names": ["007", "7", "100", "di"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    write_parquet(tmp_path / "set/data/train-00000-of-00002.parquet", RECORDS, "identity", metadata)
    assert "numbers suggest 2" in pack(tmp_path / "set", tmp_path / "packed").skipped[0]
    assert contents(tmp_path / "packed", ["di"]) == RECORDS[:9]


def test_other_columns_are_named(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"jpg": IMAGES, "Label": range(12)}), tmp_path / "a.parquet")
    assert figures(tmp_path / "a.parquet") == (12, 12, [])
    pyarrow.parquet.write_table(pyarrow.table({"image": ["a.jpg"], "age": [3]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"It has image \(string\), age \(int64\)"):
        inspect_data(tmp_path)


def test_a_shard_is_opened_once_while_the_process_has_descriptors_to_spare(tmp_path, monkeypatch):
    records = face_records(people=8)
    folder, opened, real_open = write_shards(tmp_path / "set", records, each=3), [], os.open
    shards, roomy, cramped = len(list(folder.iterdir())), open_dataset([folder]), open_dataset([folder])
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.append(path) or real_open(path, *rest))

    def opens_in_an_epoch(dataset):
        opened.clear()
        assert [(each.label, each.read()) for each in dataset] == records
        return len(opened)

    assert [opens_in_an_epoch(roomy), opens_in_an_epoch(roomy)] == [shards, 0]
    assert opens_in_an_epoch(pickle.loads(pickle.dumps(roomy))) == shards  # as in the reader process
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2, 2))
    held = psutil.Process().num_fds()
    assert opens_in_an_epoch(cramped) == len(records) and psutil.Process().num_fds() <= held


def test_a_shard_that_was_cut_since_it_was_indexed_is_an_outage(tmp_path):
    dataset = open_dataset([write_shards(tmp_path / "set", face_records(people=2), each=100)])
    whole = (shard := tmp_path / "set" / "faces-0000.tar").read_bytes()
    record = dataset.record(0)
    record.read()
    shard.write_bytes(b"")
    with pytest.raises(StorageUnavailable, match="become shorter"):
        record.read()
    (draft := tmp_path / "draft").write_bytes(whole)
    draft.replace(shard)
    with pytest.raises(StorageUnavailable):  # the old file, which is then given up
        record.read()
    assert record.read() == face_records(people=2)[0][1]


def test_an_outage_in_a_shard_loses_and_repeats_nothing(tmp_path, monkeypatch):
    records = face_records(people=8, side=64)
    folder, real_open, failures = write_shards(tmp_path / "set", records, each=12), Path.open, [9000, 20_000]

    class Failing(io.BytesIO):
        def read(self, size):
            if failures and self.tell() > failures[0]:
                raise OSError(errno.EIO, f"fails at {failures.pop(0)}")
            return super().read(size)

    def flaky_open(path, *arguments, **options):
        file = real_open(path, *arguments, **options)
        if path.name != "faces-0001.tar":
            return file
        with file:
            return Failing(file.read())

    monkeypatch.setattr(Path, "open", flaky_open)
    assert not pack(folder, tmp_path / "packed").skipped and not failures
    assert contents(tmp_path / "packed") == records


@pytest.mark.parametrize("fields", [(".image", ".label"), (".img", ""), ("", ".target")])
def test_members_may_have_the_names_of_fields(tmp_path, fields):
    named = [
        member
        for key, (label, image) in enumerate(RECORDS)
        for member in [
            (f"a.b/{key}{fields[0]}.jpg", image),
            (f"a.b/{key}.json", b"{}"),
            (f"a.b/{key}{fields[1]}.cls", b"%d" % label),
        ][:: 1 if key % 2 else -1]
    ]
    assert contents(write_tar(tmp_path / "faces.tar", named)) == RECORDS


def test_keys_with_dots_keep_their_own_labels(tmp_path):
    images = [(f"J.K._{key}.jpg", image) for key, image in enumerate(IMAGES)]
    labels = [(f"J.K._{key}.cls", b"%d" % label) for key, (label, _) in enumerate(RECORDS)]
    assert contents(write_tar(tmp_path / "faces.tar", images + labels)) == RECORDS


@pytest.mark.parametrize(("column", "labels"), [("identity", range(6)), ("label", "abcdef")])
def test_shards_that_label_their_rows_differently_are_refused(tmp_path, column, labels):
    write_parquet(tmp_path / "faces-0.parquet", RECORDS[:6])
    write_parquet(tmp_path / "faces-1.parquet", list(zip(labels, IMAGES, strict=False)), column)
    with pytest.raises(
        InputError, match=rf"faces-0.parquet by numbers in `label`, and faces-1.parquet by .*{column}"
    ):
        inspect_data(tmp_path)


def test_a_row_without_bytes_or_with_a_label_that_is_no_text_says_so(tmp_path):
    labels = pyarrow.array([b"Ann", b"Ann", "Zoë".encode("cp1252")]).view(pyarrow.string())
    images = [{"bytes": image, "path": "a.jpg"} for image in (IMAGES[0], None, IMAGES[1])]
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": labels}), tmp_path / "a.parquet")
    usable, _, (path, label) = figures(tmp_path)
    assert (
        usable == 1
        and "row 1: it holds the image's path" in path
        and "row 2: its label is not UTF-8" in label
    )
