import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.datasets import MAGIC, face_records, people_folder, recordio_set, write_records
from svface.pipelines.data.dataset import Dataset, open_dataset
from svface.pipelines.data.formats import rec_index, record_file
from svface.pipelines.data.photos.images import CorruptImage
from svface.pipelines.data.photos.reading import Reading
from svface.pipelines.prepare.pack import pack
from svface.pipelines.runtime.errors import InputError

payloads = st.lists(st.just(MAGIC) | st.binary(min_size=1, max_size=8), min_size=1, max_size=6).map(b"".join)
record_lists = st.lists(st.tuples(st.integers(0, 2**24), payloads), min_size=1, max_size=8)


def contents(dataset):
    """Each record's label and file, or None if it is corrupt."""
    found = []
    for record in dataset.records(np.arange(len(dataset))):
        try:
            found.append((record.label, record.read()))
        except CorruptImage:
            found.append(None)
    return found


def valid_files(path):
    try:
        return [found[1] for found in contents(Dataset([path], ())) if found]
    except InputError as error:
        assert str(path) in str(error)
        return []


@pytest.fixture
def builds(monkeypatch):
    built = []

    def build(rec):
        built.append(rec)
        time.sleep(0.05)  # long enough for others to arrive
        return rec_index.index_recordio(rec)

    monkeypatch.setattr(record_file, "index_recordio", build)
    return built


@pytest.mark.quick
@pytest.mark.parametrize("make", [recordio_set, people_folder])
def test_both_kinds_give_their_images(tmp_path, make):
    dataset = open_dataset([make(tmp_path)])
    assert (len(dataset), dataset.num_classes) == (12, 4)
    assert contents(dataset) == contents(pickle.loads(pickle.dumps(dataset))) == face_records()


@pytest.mark.parametrize(
    "layout",
    [
        "flat",
        "no_idx",
        "idx_crlf",
        "flat_array_labels",
        "classic",
        "classic_array_labels",
        "shuffled_keys_with_gaps",
        "labels_with_gaps",
    ],
)
def test_sets_written_by_mxnet(real_data, layout):
    people = "Abdullah_Gul", "Adrien_Brody", "Ali_Naimi", "Alvaro_Uribe"
    expected = [
        (label, (real_data / f"lfw/test/{name}/{name}_000{shot}.jpg").read_bytes())
        for label, name in enumerate(people)
        for shot in (1, 2, 3)
    ]
    assert contents(open_dataset([real_data / "formats/recordio" / layout / "train.rec"])) == expected


@given(record_lists, st.booleans(), st.booleans(), st.sampled_from([16, 64, 1 << 20]))
@pytest.mark.quick
def test_any_records_come_back(tmp_path_factory, records, has_idx, array_labels, window):
    stored = [([label, 1] if array_labels else label, file) for label, file in records]
    folder = write_records(tmp_path_factory.mktemp("set"), stored)
    whole = open_dataset([shutil.copytree(folder, folder / "copy")])
    if not has_idx:
        (folder / "train.idx").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rec_index, "WINDOW", window)
        dataset = open_dataset([folder])
    labels = sorted({label for label, _ in records})
    assert contents(dataset) == [(labels.index(label), file) for label, file in records]
    assert dataset.fingerprint == whole.fingerprint


@given(record_lists, st.floats(0, 1), st.booleans())
def test_a_cut_file_keeps_the_records_before_the_cut(tmp_path_factory, records, share, has_idx):
    folder = write_records(tmp_path_factory.mktemp("set"), records)
    size = (folder / "train.rec").stat().st_size
    ends = [*map(int, (folder / "train.idx").read_text().split()[3::2]), size]
    cut = int(share * size) // 4 * 4
    os.truncate(folder / "train.rec", cut)
    if not has_idx:
        (folder / "train.idx").unlink()
    assert valid_files(folder) == [file for (_, file), end in zip(records, ends, strict=True) if end <= cut]


@given(record_lists, st.integers(0, 999), st.integers(1, 255), st.booleans())
def test_a_flipped_byte_costs_one_record_at_most(tmp_path_factory, records, at, bits, has_idx):
    folder = write_records(tmp_path_factory.mktemp("set"), records)
    data = bytearray((folder / "train.rec").read_bytes())
    data[at % len(data)] ^= bits
    (folder / "train.rec").write_bytes(data)
    if not has_idx:
        (folder / "train.idx").unlink()
    found = valid_files(folder)
    assert sum(file not in found for _, file in records) <= 1


def test_identity_ranges_are_never_trusted(tmp_path):
    images = face_records(2, 1)
    write_records(tmp_path, [([3, 5], b""), *images, ([2, 3], b""), ([1, 2], b"")])
    assert contents(open_dataset([tmp_path])) == images


@pytest.mark.parametrize("label", [-1, 0.5, float("nan"), float("inf")])
def test_a_label_that_is_no_class_breaks_its_record(tmp_path, label):
    dataset = open_dataset([write_records(tmp_path, [(7, b"a"), (label, b"b")])])
    assert (contents(dataset), dataset.num_classes) == ([(0, b"a"), None], 1)


@pytest.mark.parametrize(
    ("top", "row"),
    [
        ("\ufeff", "{}  {} \r\n\r\n"),
        ("key,offset\r\n", "{},{}\r\n"),
        ("sep=;\nThe index;;\n;;\n", '"{}";"{}";\n'),
        ("", "{}.0\t{}.0\r"),
    ],
)
def test_an_idx_as_editors_and_spreadsheets_save_it(tmp_path, top, row):
    idx = recordio_set(tmp_path) / "train.idx"
    idx.write_text(top + "".join(row.format(*line.split()) for line in idx.read_text().splitlines()))
    assert contents(open_dataset([tmp_path])) == face_records()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,0\n\n1,1.23457E+11\n", ", line 3: found '1 1.23457E"),
        ("0\t0\t7\n", ", line 1"),
        ("x0\t0\n1\t40\n", ", line 1"),
        ("0)0\n1\t40\n", ", line 1"),
        ("-1\t-1\n1\t40\n", ", line 1"),
        ("0\t0\n1\t-4\n", ", line 2"),
        ("0\t0\n1", ", line 2"),
        ("0\t0\n0\t40\n", ": the key 0 is listed twice"),
        ("key,offset\n", ": it lists no record"),
        ("", ": it lists no record"),
    ],
)
def test_a_bad_idx_is_explained(tmp_path, text, cause):
    (recordio_set(tmp_path) / "train.idx").write_text(text)
    with pytest.raises(InputError, match=f"train.idx{cause}.*delete it"):
        open_dataset([tmp_path])


def test_an_idx_that_misses_records_is_not_passed_over(tmp_path, caplog):
    (write_records(tmp_path, face_records()) / "train.idx").write_text("0\t0\n")
    assert len(open_dataset([tmp_path])) == 1
    assert "belong to no record of train.idx" in caplog.text


def test_what_is_no_data_set(tmp_path):
    (tmp_path / "photo.jpg").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "junk.rec").write_bytes(b"<html>404</html>" * 9)
    causes = {
        "absent": "does not exist",
        "loop": "levels of symbolic links",
        "photo.jpg": "is not a data set",
        "junk.rec": "no image",
        "": "no image",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            open_dataset([tmp_path / name])


def test_labels_that_a_float32_has_rounded_are_refused(tmp_path):
    records = [(30_000_003 + label, file) for label, file in face_records()]
    with pytest.raises(InputError, match=r"12 of its labels are past 16,777,216.*rounded"):
        open_dataset([write_records(tmp_path, records)])


def test_one_name_in_two_sets_is_one_person_or_two_as_the_user_says(tmp_path):
    first, second = people_folder(tmp_path / "a", 3, 1), people_folder(tmp_path / "b", 4, 1)
    for folder in first, second:
        (folder / "person_000").rename(folder / "7")  # numbers are not names
    pack(second, second := tmp_path / "packed")
    with pytest.raises(InputError, match=r"'person_001' is in both .*a and .*data\.same_names=join"):
        open_dataset([first, second])
    joined, apart = (Dataset([first, second], (), Reading(same_names=way)) for way in ("join", "separate"))
    assert (joined.labels().tolist(), joined.num_classes) == ([0, 1, 2, 3, 1, 2, 4], 5)
    assert apart.labels().tolist() == list(range(7)) and apart.fingerprint != joined.fingerprint
    without = Dataset([first, second], ["person_001"], Reading(same_names="join"))
    assert [label for label, _ in contents(without)] == [0, 1, 2, 1, 3]


def test_the_labels_of_several_sets_follow_each_other(tmp_path):
    dataset = open_dataset([recordio_set(tmp_path / "a", 2, 1), people_folder(tmp_path / "b", 3, 1)])
    assert dataset.num_classes == 5
    assert [record.label for record in dataset.records(np.array([4, 0, 2, 1, 3]))] == [4, 0, 2, 1, 3]


@pytest.mark.parametrize(("make", "file"), [(recordio_set, "train.rec"), (people_folder, "person_001/1.jpg")])
def test_the_fingerprint_follows_the_contents_alone(tmp_path, make, file):
    before = open_dataset([make(tmp_path / "a")]).fingerprint
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert open_dataset([copy]).fingerprint == before

    status, data = (copy / file).stat(), bytearray((copy / file).read_bytes())
    data[700] ^= 1
    (copy / file).write_bytes(data)
    os.utime(copy / file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_dataset([copy]).fingerprint != before


def test_the_fingerprint_follows_the_label_map(tmp_path):
    a = write_records(tmp_path / "a", [(0, b"x"), (1, b"y")])
    b = write_records(tmp_path / "b", [(1, b"x"), (0, b"y")])
    choices = ([a], []), ([b], []), ([a, b], []), ([b, a], []), ([a], [0]), ([a], [1])
    assert len({open_dataset(*choice).fingerprint for choice in choices}) == len(choices)


@pytest.mark.quick
def test_fingerprints_stay_as_checkpoints_stored_them(tmp_path):
    (tmp_path / "people/Ann").mkdir(parents=True)
    (tmp_path / "people/Ann/1.jpg").write_bytes(b"x")
    paths = [write_records(tmp_path / "rec", [(3, b"x"), (9, b"y" * 9)]), tmp_path / "people"]
    assert open_dataset(paths, [3]).fingerprint[:16] == "765595dc09c2c002"


def test_one_opener_builds_the_index_for_all(tmp_path, builds):
    recordio_set(tmp_path)
    with ThreadPoolExecutor(3) as pool:
        assert [len(dataset) for dataset in pool.map(open_dataset, [[tmp_path]] * 3)] == [12] * 3
    assert len(builds) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["train.idx", "train.rec"]


def test_a_stale_or_corrupt_cache_is_replaced(tmp_path, monkeypatch, builds):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    open_dataset([recordio_set(tmp_path / "set", people=2)])
    (oldest,) = (tmp_path / "cache").rglob("rows.npy")
    open_dataset([recordio_set(tmp_path / "set", people=3)])
    (in_use,) = set((tmp_path / "cache").rglob("rows.npy")) - {oldest}
    os.utime(oldest.parent, (0, 0))
    assert open_dataset([recordio_set(tmp_path / "set", people=4)]).num_classes == 4
    assert in_use.exists() and not oldest.exists()
    (rows,) = set((tmp_path / "cache").rglob("rows.npy")) - {in_use}
    os.truncate(rows, 140)
    assert contents(open_dataset([tmp_path / "set"])) == face_records()
    assert len(builds) == 4


def test_a_stored_index_is_used_and_a_newer_releases_is_left_alone(tmp_path, monkeypatch, builds):
    """index_2 is the cached index of the set beside it. Never write either again."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stored = Path(__file__).with_name("index_2")
    open_dataset([stored / "set"])
    (cached,) = (path.parent for path in tmp_path.rglob("rows.npy"))
    newer = shutil.copytree(cached, tmp_path / "svface/index-v3" / cached.parent.name / cached.name)
    (newer / "rows.npy").write_bytes(b"another layout")
    shutil.rmtree(cached)
    shutil.copytree(stored / "index", cached)
    assert contents(open_dataset([stored / "set"])) == [(1, b"first"), (0, b"second"), (1, b"third")]
    assert len(builds) == 1 and (newer / "rows.npy").read_bytes() == b"another layout"


def test_a_record_past_4_gib_is_found(tmp_path):
    first, second = face_records(people=2, shots=1)
    far, folder = (5 << 30) + 4, write_records(tmp_path / "set", [first])
    with (folder / "train.rec").open("r+b") as rec:  # a hole takes no room
        rec.seek(far)
        rec.write((write_records(tmp_path / "other", [second]) / "train.rec").read_bytes())
    (folder / "train.idx").write_text(f"0\t0\n1\t{far}\n")
    assert contents(open_dataset([folder])) == [first, second]


def test_more_images_than_a_float32_counts(tmp_path):
    count, layout = 2**24 + 3, "<u4,<u4,<u4,<f4,<u8,<u8,<u4"  # the frame, the header, and four bytes of image
    with (tmp_path / "train.rec").open("wb") as rec:
        for numbers in np.array_split(np.arange(count), 32):
            records = np.zeros(len(numbers), layout)
            records["f0"], records["f1"] = int.from_bytes(MAGIC, "little"), 28
            records["f3"], records["f6"] = numbers % 1000, numbers
            records.tofile(rec)
    dataset = open_dataset([tmp_path])
    last = [(record.label, record.read()) for record in map(dataset.record, range(count - 4, count))]
    (tmp_path / "train.rec").unlink()
    assert (len(dataset), dataset.num_classes) == (count, 1000)
    assert last == [(number % 1000, number.to_bytes(4, "little")) for number in range(count - 4, count)]


def test_an_unwritable_cache_only_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert contents(open_dataset([recordio_set(tmp_path)])) == face_records()
    assert "XDG_CACHE_HOME" in caplog.text


@pytest.mark.quick
class TestExclusion:
    without_1_and_2 = tuple((min(label, 1), file) for label, file in face_records() if label in (0, 3))

    def test_by_label_and_by_name(self, tmp_path):
        people = people_folder(tmp_path / "people")
        pack(people, tmp_path / "packed")
        for path, exclude in [
            (recordio_set(tmp_path / "rec"), [1, "2"]),
            (people, ["person_001", "person_002"]),
            (tmp_path / "packed", ["person_001", 2]),
        ]:
            dataset = open_dataset([path], exclude)
            assert (tuple(contents(dataset)), dataset.num_classes) == (self.without_1_and_2, 2)

    def test_by_a_text_file_or_a_test_set(self, tmp_path, caplog):
        people, test = people_folder(tmp_path / "people"), people_folder(tmp_path / "test", people=3)
        (test / "person_000").rename(test / "stranger")
        (people / "person_002").rename(people / "z Jose\u0301")
        (people / "person_003").rename(people / "zz")
        (test / "person_002").rename(test / "z Jos\u00e9")
        listed = tmp_path / "list.txt"
        listed.write_text("\ufeffperson_001 \r\n\r\n# a note\r\nz Jos\u00e9\r\nstranger")
        table = tmp_path / "table.txt"
        table.write_text('person_001;;\r\n;;\r\n"z Jos\u00e9";\r\n"King, Ada"')
        for entry in listed, table, test:
            assert tuple(contents(open_dataset([people], [entry]))) == self.without_1_and_2
            assert f"{entry}: 2 of its 3 identities are left out" in caplog.text

    def test_a_label_needs_its_set_where_several_have_it(self, tmp_path):
        paths = [recordio_set(tmp_path / "a", 2, 1), recordio_set(tmp_path / "b", 3, 2)]
        with pytest.raises(InputError, match="set1:1 or set2:1"):
            open_dataset(paths, [1])
        assert [label for label, _ in contents(open_dataset(paths, ["set2:1"]))] == [0, 1, 2, 2, 3, 3]

    @pytest.mark.parametrize(
        ("exclude", "cause"),
        [(["nobody"], "none of its 1"), ([0, 1, 2, 3], "no identity"), ([Path("absent")], "cannot be read")],
    )
    def test_mistakes_are_errors(self, tmp_path, exclude, cause):
        with pytest.raises(InputError, match=cause):
            open_dataset([recordio_set(tmp_path)], exclude)

    @pytest.mark.parametrize("text", ['"","x"\n"1","3"', '# two columns\n"1";3'])
    def test_a_table_is_not_cut_to_its_first_column(self, tmp_path, text):
        (listed := tmp_path / "list.csv").write_text(text)
        with pytest.raises(InputError, match=r"line 2: .*one identity a row"):
            open_dataset([recordio_set(tmp_path)], [listed])

    def test_every_spelling_of_a_name_is_left_out_and_a_near_miss_is_refused(self, tmp_path):
        people = people_folder(tmp_path / "people")
        (people / "person_001").rename(people / "person_001 Lee")
        (people / "person_002").rename(people / "person_001  Lee")
        assert tuple(contents(open_dataset([people], ["person_001\xa0Lee"]))) == self.without_1_and_2
        (listed := tmp_path / "list.txt").write_text("person_000\nPerson 003\n")
        for entries in [listed], ["person_000", "persn_003"]:
            with pytest.raises(InputError, match="but 'person_003' is, and would be trained on"):
                open_dataset([people], entries)

    def test_a_name_may_start_with_a_quote(self, tmp_path):
        people = people_folder(tmp_path / "people")
        (people / "person_000").rename(people / '"Al" King')
        (listed := tmp_path / "list.txt").write_text('"Al" King')
        assert open_dataset([people], [listed]).num_classes == open_dataset([people]).num_classes - 1
