import csv
import hashlib
import itertools
import json
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from support.datasets import encode, picture
from support.images import names_in
from support.photos import portraits, scene
from support.training import CPU, run_all
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.formats.aligned import source_paths
from svface.pipelines.data.photos.images import decode_image, encode_jpeg
from svface.pipelines.data.stage import stage
from svface.pipelines.detect.choice import DetectorChoice
from svface.pipelines.detect.files import SHIPPED
from svface.pipelines.diagnostics.bench.detect import bench_detect
from svface.pipelines.inference.find import find_faces
from svface.pipelines.prepare.align import plan
from svface.pipelines.prepare.align.options import AlignOptions
from svface.pipelines.prepare.align.run import align
from svface.pipelines.prepare.inspect import inspect_data
from svface.pipelines.prepare.pack import pack
from svface.pipelines.runtime.errors import InputError, Outage, Stopped
from svface.pipelines.runtime.job import Job

NAMES = ["2", "10", "=cmd", "Ada, King", "José 王"]  # in the order of their labels
SHOTS = 21  # so people span parts, and the last part is short


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    portraits(folder := tmp_path_factory.mktemp("source") / "photos", NAMES, SHOTS)
    return folder


@pytest.fixture
def options(photos, tmp_path):
    return AlignOptions(photos, tmp_path / "out", landmarks=photos.with_name("landmarks.txt"))


@pytest.fixture(scope="module")
def undisturbed(photos, tmp_path_factory):
    align(
        AlignOptions(
            photos, out := tmp_path_factory.mktemp("out"), landmarks=photos.with_name("landmarks.txt")
        )
    )
    return out


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def contents(folder):
    """Each image's person and file."""
    dataset = open_dataset([folder])
    names = dataset.sources[0].names()
    return [(names[record.label], record.read()) for record in dataset.records(np.arange(len(dataset)))]


@dataclass
class Align:
    options: AlignOptions
    stop_after: int | None = None

    def __call__(self, job):
        asked, is_last = itertools.count(), job.rank == job.world_size - 1
        return align(
            self.options, replace(job, should_stop=lambda: is_last and next(asked) == self.stop_after)
        )


@pytest.mark.quick
def test_the_set_holds_each_photo_once_under_its_person(undisturbed):
    found = contents(undisturbed)
    assert [name for name, _ in found] == [name for name in NAMES for _ in range(SHOTS)]
    assert len({file for _, file in found}) == len(found)
    assert inspect_data(undisturbed).sizes == {"112x112": len(found)}
    assert decode_image((undisturbed / "contact-sheet.jpg").read_bytes()).shape[1] == 12 * 112
    assert open_dataset([undisturbed], ["Ada, King"]).num_classes == len(NAMES) - 1


def test_ranks_and_stops_change_no_byte(options, undisturbed):
    (stopped,) = run_all(2, Align(options, stop_after=40))
    assert "The same command resumes" in stopped.error(Stopped)
    with pytest.raises(InputError, match="has not finished"):
        open_dataset([options.out])
    refused, finished, again = run_all(3, Align(replace(options, side=120)), Align(options), Align(options))
    assert "--side was 112 and is now 120" in refused.error(InputError)
    assert "Resuming after 96 of the 105" in finished.log and "finished already" in again.log
    assert finished.value == again.value and (again.value.images, again.value.identities) == (105, 5)
    assert files(options.out) == files(undisturbed)


def test_a_kill_at_any_rename_loses_nothing(options, undisturbed, tmp_path, monkeypatch):
    """A copy of the folder just before or after a rename is what a kill then would leave."""
    rename, copies = Path.replace, []

    def copying(draft, target):
        copies.append(shutil.copytree(options.out, tmp_path / f"copy-{len(copies)}"))
        rename(draft, target)
        copies.append(shutil.copytree(options.out, tmp_path / f"copy-{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        align(options)
    assert len(copies) > 20
    for copy in copies:
        align(replace(options, out=copy))
        assert files(copy) == files(undisturbed), copy.name


def test_photos_out_of_reach_and_damaged_parts_are_not_given_up(options, photos, undisturbed, tmp_path):
    options = replace(options, photos=shutil.copytree(photos, tmp_path / "photos"))
    with pytest.raises(Stopped):
        Align(options, stop_after=70)(Job())
    (options.out / "parts" / "000000.rec").unlink()
    (options.out / ".aligning" / "000001.json").write_text("")
    options.photos.rename(tmp_path / "unmounted")
    options.photos.mkdir()
    with pytest.raises(Outage, match="was there when the photos were listed"):
        align(replace(options, outage_seconds=0))
    options.photos.rmdir()
    with pytest.raises(Outage, match="holds an unfinished alignment"):
        align(replace(options, outage_seconds=0))
    (tmp_path / "unmounted").replace(options.photos)
    align(options)
    assert contents(options.out) == contents(undisturbed)


@pytest.fixture(params=["linked folders", "linked photos", "a list"])
def volumes(request, options, photos, tmp_path):
    """Options for photos of which the last two people lie in `tmp_path / "volume"`."""
    linked = tmp_path / "linked"
    for name in NAMES:
        home = shutil.copytree(photos / name, tmp_path / ("volume" if name in NAMES[3:] else "other") / name)
        for target in home.iterdir() if request.param == "linked photos" else [home]:
            (link := linked / target.relative_to(home.parent)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
    options = replace(options, photos=linked, outage_seconds=0)
    if request.param != "a list":
        return options
    rows = (f"{name}/{shot}.jpg\t{name}\n" for name in NAMES for shot in range(SHOTS))
    (tmp_path / "list.txt").write_text("".join(rows), encoding="utf-8")
    return replace(options, photos=tmp_path / "list.txt", images=linked)


def begin(options):
    with pytest.raises(Stopped):
        Align(options, stop_after=40)(Job())


def test_a_volume_that_goes_away_costs_no_photo(volumes, undisturbed, tmp_path):
    begin(volumes)
    (tmp_path / "volume").rename(tmp_path / "away")
    with pytest.raises(Outage, match=r"Ada, King.*--skip-missing.*run the same command again") as outage:
        align(volumes)
    assert outage.value.exit_code == 75 and not (volumes.out / "aligned.json").exists()
    on_purpose = align(
        replace(volumes, out=shutil.copytree(volumes.out, tmp_path / "copy"), skip_missing=True)
    )
    assert on_purpose.reasons == {"unreadable": 2 * SHOTS}

    job = Job()

    def back_while_it_waits():
        if job.pulse.beats and (tmp_path / "away").exists():
            with suppress(FileNotFoundError):  # another thread was quicker
                (tmp_path / "away").rename(tmp_path / "volume")
        return False

    assert (
        align(replace(volumes, outage_seconds=60), replace(job, should_stop=back_while_it_waits)).skipped == 0
    )
    assert contents(volumes.out) == contents(undisturbed)


def test_a_volume_that_was_away_from_the_start_is_named_then_and_later(volumes, tmp_path, caplog):
    (tmp_path / "volume").rename(tmp_path / "away")
    with pytest.raises(Outage, match=r"lead into folders that are missing or empty.*--skip-missing"):
        align(volumes)
    on_purpose = replace(volumes, skip_missing=True)
    assert align(on_purpose).images == align(on_purpose).images == 3 * SHOTS
    assert "If their storage is away" in caplog.text
    (tmp_path / "away").rename(tmp_path / "volume")
    with pytest.raises(InputError, match=r"could not be read then and can now|before photos were added"):
        align(volumes)


def test_a_photo_that_is_repaired_is_noticed(tmp_path):
    portraits(folder := tmp_path / "photos", "ab")
    options = AlignOptions(folder, tmp_path / "out", landmarks=tmp_path / "landmarks.txt")
    whole = (folder / "a/0.jpg").read_bytes()
    (folder / "a/0.jpg").write_bytes(whole[:100])
    assert align(options).reasons == align(options).reasons == {"unreadable": 1}
    (folder / "a/0.jpg").write_bytes(whole)
    with pytest.raises(InputError, match=r"could not be read then and can now, such as a/0\.jpg"):
        align(options)


def test_pack_keeps_each_crops_photo_and_refuses_records(undisturbed, tmp_path):
    pack(undisturbed, packed := tmp_path / "packed")
    title, *rows = (undisturbed / "sources.csv").read_text(encoding="utf-8-sig").splitlines()
    assert (packed / "sources.csv").read_text(encoding="utf-8-sig").splitlines() == [title, *rows]
    for records in packed, packed / "train.rec":
        assert names_in(records) == list(source_paths(undisturbed))
        with pytest.raises(InputError, match="is a RecordIO set already"):
            pack(records, tmp_path / "again")

    part = shutil.copytree(undisturbed, tmp_path / "damaged") / "parts" / "000000.rec"
    part.write_bytes(part.read_bytes().replace(b"\xff\xd8", b"no", 1))
    assert len(pack(tmp_path / "damaged", tmp_path / "fewer").skipped) == 1
    assert (tmp_path / "fewer" / "sources.csv").read_text(encoding="utf-8-sig").splitlines()[1:] == [
        f"{record},{row.partition(',')[2]}" for record, row in enumerate(rows[1:])
    ]


def test_the_detection_bench_takes_an_aligned_sets_crops(undisturbed):
    assert bench_detect(undisturbed, DetectorChoice(), limit=3).photos == 3


def test_the_first_releases_unfinished_set_resumes_and_regains_what_an_outage_cost(
    volumes, undisturbed, tmp_path
):
    begin(volumes)
    (tmp_path / "volume").rename(tmp_path / "away")
    with pytest.raises(Stopped):
        Align(replace(volumes, skip_missing=True), stop_after=66)(Job())
    (tmp_path / "away").rename(tmp_path / "volume")
    with closing(sqlite3.connect(volumes.out / ".aligning" / "plan.sqlite")) as db:
        db.executescript("DROP TABLE missing; CREATE TABLE witnesses (path)")
    for file in (volumes.out / ".aligning").glob("*.json"):
        stored = json.loads(file.read_text())
        file.write_text(
            json.dumps({key: stored[key] for key in stored.keys() - {"turned", "doubtful", "--person-depth"}})
        )
    assert "No such file" in (volumes.out / ".aligning" / "000002.json").read_text()
    align(volumes)
    assert contents(volumes.out) == contents(undisturbed)


def test_what_an_earlier_shipped_detector_began_is_finished_and_stays_so(photos, tmp_path, caplog):
    def as_the_first_release_wrote(file):
        today = hashlib.sha256(SHIPPED.read_bytes()).hexdigest()[:16]
        file.write_text(file.read_text().replace(today, "241d3977cecf2f6b"))

    caplog.set_level("INFO")
    begin(options := AlignOptions(photos, tmp_path / "out"))
    as_the_first_release_wrote(options.out / ".aligning" / "recipe.json")
    other = tmp_path / "other.safetensors"
    other.write_bytes(SHIPPED.read_bytes()[:-2] + bytes(2))
    with pytest.raises(InputError, match="--detector was"):
        align(replace(options, detector=DetectorChoice(other)))
    finished = align(options)
    as_the_first_release_wrote(options.out / "aligned.json")
    assert align(options) == finished and finished.images + finished.skipped == len(NAMES) * SHOTS
    assert caplog.text.count("an earlier release's shipped detector") == 2


def test_each_crop_leads_back_to_its_photo(undisturbed, tmp_path):
    expected = [f"{name}/{shot}.jpg" for name in NAMES for shot in sorted(map(str, range(SHOTS)))]
    assert list(source_paths(undisturbed)) == expected
    assert source_paths(Path(__file__).with_name("format_1")) is None
    table = shutil.copytree(undisturbed, tmp_path / "copy") / "sources.csv"
    title, *rows = table.read_bytes().splitlines(keepends=True)
    for edited in rows[::-1], rows[:-1]:
        table.write_bytes(b"".join([title, *edited]))
        with pytest.raises(InputError, match=r"sources\.csv: is not as svface wrote it"):
            source_paths(table.parent)


def test_families_are_noticed_and_split_by_the_person_depth(tmp_path, caplog):
    portraits(folder := tmp_path / "photos", ["F0/MID0", "F0/MID1", "F1/MID0"])
    options = AlignOptions(folder, tmp_path / "out", landmarks=tmp_path / "landmarks.txt")
    with pytest.raises(InputError, match="--person-depth 2"):
        align(options)
    assert not options.out.exists() and align(replace(options, person_depth=1)).identities == 2
    with pytest.raises(InputError, match="--person-depth was 1 and is now 2"):
        align(replace(options, person_depth=2))
    caplog.clear()
    align(replace(options, out=tmp_path / "deeper", person_depth=2))
    assert [name for name, _ in contents(tmp_path / "deeper")][::2] == ["F0/MID0", "F0/MID1", "F1/MID0"]
    assert not caplog.text
    with pytest.raises(InputError, match="Lower --person-depth"):
        align(replace(options, out=tmp_path / "too deep", person_depth=3))


@pytest.mark.quick
def test_turned_photos_are_counted_and_records_give_what_their_files_do(tmp_path):
    portraits(folder := tmp_path / "photos", "ab")
    (folder / "b/0.jpg").write_bytes(encode_jpeg(np.rot90(decode_image((folder / "b/0.jpg").read_bytes()))))
    done = align(AlignOptions(folder, tmp_path / "out"))
    assert done.turned == 1 and done.sources.read_text().split()[2:] == [
        "1,a/1.jpg,0,0",
        "2,b/0.jpg,90,0",
        "3,b/1.jpg,0,0",
    ]

    pack(folder, tmp_path / "packed")
    align(AlignOptions(tmp_path / "packed", tmp_path / "of records"))
    assert contents(tmp_path / "of records") == contents(tmp_path / "out")
    assert list(source_paths(tmp_path / "of records")) == [
        each["path"] for each in find_faces(tmp_path / "packed")
    ]
    with pytest.raises(InputError, match="is aligned already"):
        align(AlignOptions(tmp_path / "out", tmp_path / "again"))


def test_drawings_of_a_sets_crops_stay_in_their_folder(tmp_path):
    portraits(tmp_path / "photos", "a", shots=1)
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists" / "people.txt").write_text("../photos/a/0.jpg a")
    align(AlignOptions(tmp_path / "lists" / "people.txt", tmp_path / "out"))
    before = files(tmp_path / "photos")
    (found,) = find_faces(tmp_path / "out", draw=tmp_path / "drawn")
    assert found["path"] == "../photos/a/0.jpg" and len(found["faces"]) == 1
    assert list(files(tmp_path / "drawn")) == ["_../photos/a/0.jpg"] and files(tmp_path / "photos") == before


def test_a_list_gives_what_its_folder_does(options, photos, undisturbed, tmp_path):
    rows = [(path.relative_to(photos), path.parent.name) for path in photos.glob("*/*")]
    with (tmp_path / "list.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("path", "person"), *rows[::-1], (photos / rows[0][0], rows[0][1])])
    align(replace(options, photos=tmp_path / "list.csv", images=photos))
    assert contents(options.out) == contents(undisturbed)


def test_every_photo_is_written_or_has_a_reason(tmp_path, caplog):
    caplog.set_level("INFO")
    portraits(folder := tmp_path / "photos", ["a", "z"])
    odd = os.fsdecode(b"caf\xe9.jpg")
    more = {
        "=b/blank.png": encode(np.zeros((90, 90, 3), np.uint8), "PNG"),
        "=b/far.jpg": encode(scene((80, 80, 0.35))[0], quality=95),
        f"a/{odd}": b"",
        "a/phone.HEIC": b"\0\0\0\x18ftypheic",
        "loose.jpg": encode(picture(0)),
        **dict.fromkeys(["a/notes.txt", "a/._0.jpg", ".DS_Store", "__MACOSX/a/0.jpg"], b"junk"),
    }
    for name, content in more.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "a" / "loop").symlink_to("loop")
    options = AlignOptions(folder, tmp_path / "out", side=120, min_face=55)
    done = align(options)
    assert (done.images, done.identities, done.skipped) == (4, 2, 5)
    assert caplog.text.count("non-commercial") == 1 and "--detector" in caplog.text
    assert "left out 1 file(s) ending in .txt, which svface does not read: a/notes.txt" in caplog.text
    with done.skipped_list.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        assert {row["path"]: row["reason"] for row in csv.DictReader(file)} == {
            "./=b/blank.png": "no face", "./=b/far.jpg": "too small", f"a/{odd}": "unreadable",
            "a/phone.HEIC": "unreadable", "loose.jpg": "no person",
        }  # fmt: skip

    packed = pack(options.out, tmp_path / "packed")
    assert (packed.images, packed.identities, packed.skipped) == (4, 2, [])
    assert (tmp_path / "packed" / "property").read_text() == "2,120,120\n"  # with no gap for =b
    assert contents(tmp_path / "packed") == contents(options.out)
    shutil.copy(folder / "a" / "0.jpg", folder / "a" / "new.jpg")
    with pytest.raises(InputError, match="before photos were added"):
        align(options)


@pytest.mark.parametrize(
    ("people", "landmarks", "message"),
    [
        ("2/0.jpg a\n2/0.jpg b", None, r"lines 1 and 2: 2/0\.jpg is listed more than once"),
        ("x/0.jpg a", "x/0.jpg" + " 1" * 10, r"none of its photos exists.*--images"),
        ("2/0.jpg a", "x/0.jpg" + " 1" * 10, r"names none of the photos.*x/0\.jpg.*2/0\.jpg"),
        ("2/0.jpg a", "2/0.jpg" + " 1" * 10, r"No photo gave a crop \(no face: 1\)"),
        ("2/0.jpg a\n2/1.jpg b\n2/2.jpg c", None, r"has 3 identities.*several sets"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(
    options, tmp_path, monkeypatch, people, landmarks, message
):
    monkeypatch.setattr(plan, "MAX_LABEL", 2)
    (tmp_path / "list.txt").write_text(people)
    (tmp_path / "marks.txt").write_text(landmarks or "")
    marks = tmp_path / "marks.txt" if landmarks else options.landmarks
    with pytest.raises(InputError, match=message):
        align(replace(options, photos=tmp_path / "list.txt", images=options.photos, landmarks=marks))
    assert not options.out.exists()


def test_a_folder_in_use_is_left_alone(options):
    before = files(options.photos)
    with pytest.raises(InputError, match="already exists, and is not an aligned set"):
        align(replace(options, out=options.photos))
    assert files(options.photos) == before


def test_a_staged_copy_reads_the_same(undisturbed, tmp_path):
    dataset = open_dataset([copy := shutil.copytree(undisturbed, tmp_path / "copy")])
    stage(dataset, tmp_path / "local", Job(device=CPU))
    shutil.rmtree(copy)
    read = [record.read() for record in dataset.records(np.arange(len(dataset)))]
    assert read == [file for _, file in contents(undisturbed)]


@pytest.mark.quick
def test_format_1_opens_and_damage_or_a_newer_format_is_named(tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "set")
    found = [(name, decode_image(file).shape) for name, file in contents(stored)]
    assert found == [("a", (112, 112, 3)), ("é", (112, 112, 3))]
    os.truncate(stored / "parts" / "000000.rec", 100)
    with pytest.raises(InputError, match=r"000000\.rec: is missing"):
        open_dataset([stored])
    (stored / "aligned.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match="Upgrade svface"):
        open_dataset([stored])
