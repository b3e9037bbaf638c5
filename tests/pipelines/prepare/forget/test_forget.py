"""After `svface forget`, the bytes on disk have nothing of one person, and all of everybody else."""

import base64
import csv
import json
import os
import re
import shutil
import signal
import stat
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from support.cleaning import decided, face, people, pooling_model, write_files
from support.datasets import recordio_set
from support.photos import TEMPLATE
from support.processes import run
from svface import Gallery, InputError, Outage, Recognizer
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.open_images import open_images
from svface.pipelines.data.photos.reading import Reading
from svface.pipelines.data.stage import stage
from svface.pipelines.runtime.job import Job
from svface.pipelines.runtime.lock import locked
from svface.pipelines.runtime.outages import Patience

NAME, HER = "Zoë O'Hara", 77
SPELLINGS = [b"Hara", "Hara".encode("utf-32-le")]  # however the rest is escaped
ALIGN = "align", "photos", "out/aligned", "--landmarks", "landmarks.txt"
CLEAN = "clean", "m.onnx", "out/aligned", "out/cleaned"
SETS = "aligned", "packed", "folders", "cleaned"
STRAY, COPY = "p05/stray.jpg", f"{NAME}/copy.jpg"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "out/cache"))


def add_photos(files):
    write_files(Path("photos"), files)
    with Path("landmarks.txt").open("a", encoding="utf-8") as marks:
        marks.writelines("\t".join([name, *map(str, TEMPLATE.ravel())]) + "\n" for name in files)


@pytest.fixture
def aligned(svface, tmp_path):
    """She has a copy, an unreadable photo and somebody else's in her folder, and one is filed under p05."""
    pooling_model(tmp_path / "m.onnx")
    hers = {f"{NAME}/{shot}.jpg": face(HER, shot) for shot in range(4)}
    odd = {COPY: face(HER, 0, quality=80), f"{NAME}/torn.jpg": b"?", f"{NAME}/other.jpg": face(3, 9)}
    add_photos(
        people(20, 4) | hers | odd | {STRAY: face(HER, 8), "p01/torn.jpg": b"?", "p02/x.jpg": face(99, 0)}
    )
    svface(*ALIGN)


@pytest.fixture
def everything(svface, aligned):
    svface("pack", "out/aligned", "out/packed")
    svface("pack", "out/aligned", "out/folders", "--folders")
    svface(*CLEAN)
    svface("enroll", "m.onnx", "out/aligned", "out/gallery")
    found = decided(Path("out/cleaned"))
    assert found[STRAY][:2] == ("relabel", NAME) and found[f"{NAME}/other.jpg"][:2] == ("relabel", "p03")


def contents(path):
    """Each image's person and file."""
    images = open_images(Path(path), people=True)
    return [(images.person(at), images.read(at)) for at in range(len(images))]


def files_below(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def holders(folder, needles):
    return sorted(
        str(path)
        for path, data in files_below(folder).items()
        if any(each in os.fsencode(path) + data for each in needles)
    )


def pictures_in(page):
    found = re.findall(r"base64,([^\"]+)", Path(page).read_text("utf-8"))
    return [cv2.imdecode(np.frombuffer(base64.b64decode(each), np.uint8), 1) for each in found]


def cells_of(sheet):
    sheet = cv2.imread(sheet)
    return [
        sheet[y : y + 112, x : x + 112]
        for y in range(0, len(sheet), 128)
        for x in range(0, sheet.shape[1], 112)
    ]


def count_hers(pictures):
    def unit(picture):
        small = cv2.resize(picture, (14, 14), interpolation=cv2.INTER_AREA).ravel() - 127.5
        return small / np.linalg.norm(small)

    her = unit(cv2.imdecode(np.frombuffer(face(HER, 50, noise=0), np.uint8), 1))
    return sum(unit(picture) @ her > 0.5 for picture in pictures)


def test_neither_name_nor_pixels_nor_embeddings_remain_and_the_others_stay_whole(svface, everything):
    before = {name: contents(f"out/{name}") for name in SETS}
    crops = {file for name in SETS for person, file in before[name] if person == NAME}
    gallery = load_file("out/gallery/gallery.safetensors")
    is_hers = gallery["people"] == json.loads(gallery["names"].tobytes()).index(NAME)
    table = np.concatenate(
        [np.load(file) for file in sorted(Path("out/cleaned").glob(".cleaning/*/images/*.npy"))]
    )
    rows = table["embedding"][(table["embedding"] @ gallery["embeddings"][is_hers].T).max(1) > 0.5]
    needles = [*SPELLINGS, *crops, *(row.tobytes() for row in (*rows, *gallery["embeddings"][is_hers]))]
    stage(open_dataset([Path("out/packed")]), Path("out/local").absolute(), Job())
    open_dataset([Path("photos")])  # its cached index has her name
    write_files(
        Path("out"), {f"teacher/{'a' * 16}-{'b' * 16}/000000.npy": rows.tobytes(), "aligned/notes": b"mine"}
    )
    write_files(Path("out/cache/svface/embeddings-v1"), {"key/block.npy": rows.tobytes()})
    Path("out/packed/train.rec").chmod(0o600)
    Path("out/aligned/sources.csv").chmod(0o640)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in Path("out").rglob("*")}
    assert len(rows) >= 6 and len(holders("out", needles)) > 20
    assert count_hers(pictures_in("out/cleaned/review.html")) and count_hers(
        cells_of("out/aligned/contact-sheet.jpg")
    )

    untouched, photos = files_below("out"), files_below("photos")
    listing = svface("forget", NAME, "out", "photos", "--json").json
    assert files_below("out").items() >= untouched.items() and not listing["erased"]
    counts = {Path(place["path"]).name: place["images"] for place in listing["places"]}
    assert counts == {"aligned": 6, "packed": 6, "folders": 6, "cleaned": 6, "gallery": is_hers.sum()}
    assert {each["value"] for each in listing["to_confirm"]} == {f"out/{name}:{STRAY}" for name in SETS[:3]}
    assert f"photos/{NAME}: may have their photos" in "".join(listing["cannot_erase"])

    done = svface("forget", NAME, "out", "photos", "--image", STRAY, "--yes", "--json").json
    assert done["images"] == listing["images"] + 3 and holders("out", needles) == []
    shown, sheet = pictures_in("out/cleaned/review.html"), cells_of("out/aligned/contact-sheet.jpg")
    assert shown and len(sheet) > 80 and count_hers(shown) == count_hers(sheet) == 0
    assert files_below("photos") == photos and Path("out/aligned/notes").read_bytes() == b"mine"
    assert all(
        stat.S_IMODE(path.stat().st_mode) == mode
        for path, mode in modes.items()
        if path.exists() and "cache" not in path.parts
    )
    assert stat.S_IMODE(Path("out/packed/forgotten.json").stat().st_mode) == 0o600
    for name in SETS:
        assert contents(f"out/{name}") == [each for each in before[name] if each[1] not in crops]
        checked = svface("inspect", f"out/{name}", "--json").json
        assert (checked["identities"], checked["problems"]) == (20, [])
    np.testing.assert_array_equal(
        load_file("out/gallery/gallery.safetensors")["embeddings"], gallery["embeddings"][~is_hers]
    )
    manifest = json.loads(Path("out/aligned/aligned.json").read_text())
    assert (manifest["images"], manifest["identities"], manifest["skipped"]) == (81, 20, {"unreadable": 1})
    assert svface("forget", NAME, "out", "--yes", "--json").json["images"] == 0
    assert svface("enroll", "m.onnx", "out/gallery", "--rebuild", "--json").json["skipped"] == []


def test_no_update_brings_them_back_and_edited_decisions_still_apply(svface, aligned):
    svface(*CLEAN)
    with Path("out/cleaned/decisions.csv").open(encoding="utf-8", newline="") as file:
        rows = [*csv.reader(file), ["p07/0.jpg", "p07", "drop"]]
    with Path("out/cleaned/decisions.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)  # as a spreadsheet saves it
    svface("forget", NAME, "out/cleaned", "--yes")
    left = len(contents("out/cleaned"))
    said = svface(*CLEAN, "--json")
    assert said.json["images"] == left - 1 and "are left out" in said.err
    assert holders("out/cleaned", SPELLINGS) == []

    svface("forget", NAME, "out/aligned", "--image", STRAY, "--yes")
    Path("photos", NAME, "1.jpg").rename("photos/p09/moved.jpg")
    add_photos({f"{NAME}/new.jpg": face(HER, 20), "p04/new.jpg": face(4, 20), "p09/moved.jpg": face(HER, 1)})
    with pytest.raises(InputError, match=r"p09/moved\.jpg: is a photo that `svface forget` erased"):
        svface(*ALIGN, "--update")
    Path("photos/p09/moved.jpg").unlink()
    said = svface(*ALIGN, "--update", "--json")
    assert (said.json["images"], said.json["identities"]) == (82, 20) and "are left out" in said.err
    Path("out/cleaned/decisions.csv").unlink()
    svface(*CLEAN, "--update")
    assert holders("out/aligned", SPELLINGS) == holders("out/cleaned", SPELLINGS) == []


def test_somebody_who_is_found_by_face_alone_stays_until_confirmed(svface, aligned, tmp_path):
    vendor = {
        f"{number:04}/{shot}.jpg": face(who, 30 + shot)
        for number, who in enumerate([HER, 1, 2])
        for shot in range(3)
    }
    svface("pack", write_files(tmp_path / "vendor", vendor), "out/vendor")
    Path("her.jpg").write_bytes(face(HER, 40))
    before = contents("out/vendor")
    search = "forget", NAME, "out", "--face", "her.jpg", "--model", "m.onnx", "--aligned", "--json"
    found = svface(*search, "--show", "out/look.html").json["to_confirm"]
    assert {(each["flag"], each["value"], each["images"]) for each in found} == {
        ("--also", "out/vendor:0000", 3),
        ("--image", f"out/aligned:{STRAY}", 1),
    }
    assert count_hers(pictures_in("out/look.html")) == 1 + 5 + 3 + 1
    assert len(svface(*search, "--yes").json["to_confirm"]) == 2
    assert contents("out/vendor") == before and not Path("out/look.html").exists()

    svface("pack", "vendor", "out/other")
    said = svface("forget", NAME, "out", "--also", "./out/vendor:0000", "--also", "0009", "--yes")
    assert contents("out/vendor") == before[3:] and contents("out/other") == before
    assert "--also 0009: matches no image" in said.err
    # The others keep their keys, by which lists name them. arcface_torch reads key 0 first.
    assert np.loadtxt("out/vendor/train.idx")[:, 0].tolist() == [0, 4, 5, 6, 7, 8]


def test_another_models_gallery_is_erased_by_name_and_said_to_be_unsearched_by_face(svface, aligned):
    svface("enroll", "m.onnx", "out/aligned", "out/gallery")
    Path("her.jpg").write_bytes(face(HER, 40))
    search = "--face", "her.jpg", "--model", "m.onnx", "--aligned", "--bgr"
    with pytest.raises(InputError, match="out/gallery: was searched by name alone"):
        svface("forget", NAME, "out/gallery", *search, "--yes")
    assert holders("out/gallery", SPELLINGS) == []


def test_a_confirmed_image_is_followed_onto_the_review_page_of_a_set_that_dropped_it(svface, aligned):
    svface(*CLEAN, "--relabel-threshold", 2)
    assert decided(Path("out/cleaned"))[STRAY][0] == "drop"
    (left,) = svface("forget", NAME, "out", "--image", f"out/aligned:{STRAY}", "--yes", "--json").json[
        "to_confirm"
    ]
    assert count_hers(pictures_in("out/cleaned/review.html")) == 1
    svface("forget", NAME, "out", left["flag"], left["value"], "--yes")
    assert count_hers(pictures_in("out/cleaned/review.html")) == 0


def test_joined_sets_lose_her_under_both_names_and_keep_a_namesake_number(svface, aligned, tmp_path):
    for name, who in ("first", [HER, 30]), ("second", [31, 32]):
        write_files(
            tmp_path / name,
            {
                f"{at:04}/{shot}.jpg": face(each, 30 + shot)
                for at, each in enumerate(who)
                for shot in range(4)
            },
        )
    join = *CLEAN, "--add", "first", "--add", "second", "--json"
    assert svface(*join).json["identities"] == 24
    notes = svface("forget", NAME, "out", "--json").json["cannot_erase"]
    (note,) = (each for each in notes if "gave" in each)  # out/aligned was searched, and second lacks her
    assert note.startswith(f"{tmp_path / 'first'}: gave out/cleaned images of theirs, such as first/0000/")
    svface("forget", NAME, "out/cleaned", "--yes")
    assert holders("out/cleaned", [*SPELLINGS, b"first/0000"]) == []
    shutil.rmtree("first/0000")
    assert svface(*join, "--update").json["identities"] == 23


def test_what_is_not_svfaces_to_change_is_named_and_left(svface, aligned, tmp_path):
    recordio_set(tmp_path / "out/foreign")
    svface("embed", "m.onnx", "out/aligned", "out/saved.npz")
    config = {"data": {"train": [str(tmp_path / "out/aligned")]}, "distill": {"cache": str(tmp_path / "far")}}
    write_files(tmp_path, {"out/run/config.yaml": yaml.dump(config).encode(), "out/run/metrics.jsonl": b""})
    cache = f"{'a' * 16}-{'b' * 16}"
    write_files(tmp_path, {f"far/{cache}/000000.npy": b"rows", f"out/{cache}/thesis.txt": b"mine"})
    os.link("out/aligned/sources.csv", "backup.csv")
    kept = {
        path: data for path, data in files_below("out").items() if not {"aligned", "cache"} & set(path.parts)
    }

    with pytest.raises(InputError, match=r"(?s)none was changed.*out/foreign: has 3 image"):
        svface("forget", "2", "out/foreign", "--yes")
    with pytest.raises(InputError, match=f'Did you mean "{NAME}"'):
        svface("forget", "Zoe OHara", "out/aligned", "--yes")
    with pytest.raises(InputError, match="does not exist"):
        svface("forget", NAME, "out", "missing", "--yes")
    said = svface("forget", NAME, "out", "m.onnx", "--also", "out/foreign:2", "--yes").out
    for words in (
        "out/foreign: has 3",
        "out/run: its models",
        "saved.npz: has their",
        "m.onnx: a model",
        "hard links",
    ):
        assert words in said
    assert files_below("out").items() >= kept.items() and not files_below("far")


def test_photos_from_a_list_are_named_and_do_not_return_to_a_gallery(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    owners = {f"{who}-{shot}.jpg": (who, shot) for who in (HER, 1, 2) for shot in range(2)}
    add_photos({name: face(*each) for name, each in owners.items()})
    rows = (f"{name},{NAME if who == HER else f'p{who}'}\n" for name, (who, _) in owners.items())
    Path("photos").rename("März")
    Path("staff.csv").write_text("".join(rows), "utf-8")
    enroll = "enroll", "m.onnx", "staff.csv", "out/gallery", "--images", "März", "--aligned", "--json"
    assert svface(*enroll).json["faces"] == 6
    svface("align", "staff.csv", "out/aligned", "--images", "März", "--landmarks", "landmarks.txt")
    svface("embed", "m.onnx", "März", "out/saved.npz", "--aligned")
    Path("pairs.txt").write_text("77-0.jpg 77-1.jpg 1\n77-0.jpg 1-0.jpg 0\n" * 10)
    for name, *flags in ("pictured", "--pictures"), ("plain",):
        svface(
            "eval", "pairs", "m.onnx", "pairs.txt", "--images", "März", "--save", f"out/{name}.json", *flags
        )

    notes = svface("forget", NAME, "out", "--yes", "--json").json["cannot_erase"]
    assert notes == [
        *(
            f"{tmp_path}/März: has 2 source photo(s) of theirs for out/{place} (77-0.jpg, 77-1.jpg). "
            "Delete them yourself"
            for place in ("aligned", "gallery")
        ),
        "out/pictured.json: may show their face, under a path without their name",
        "out/saved.npz: may hold their embeddings, under paths without their name",
    ]
    svface("forget", NAME, "out/gallery", "--image", tmp_path / "März/1-0.jpg", "--yes")
    again = svface(*enroll)
    assert (again.json["added"], again.json["faces"]) == ([], 3) and "still has 3 image(s)" in again.err
    gallery = Gallery("out/gallery", Recognizer("m.onnx", aligned=True))
    for person, photo in (NAME, face(HER, 3)), ("p1", "März/1-0.jpg"):
        with pytest.raises(InputError, match=r"was erased from .*forgotten\.json"):
            gallery.enroll(person, photo)
    assert gallery.enroll("p1", face(1, 3)) == [] and len(gallery.faces()) == 4
    assert holders("out/gallery", SPELLINGS) == []
    Path("out/gallery/forgotten.json").unlink()
    assert svface(*enroll).json["added"] == [NAME]


def test_an_erased_photo_does_not_return_to_a_gallery_under_another_path_and_name(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    add_photos({"a/0.jpg": face(HER, 0), "b/0.jpg": face(1, 0)})
    assert svface("enroll", "m.onnx", "photos", "gallery", "--aligned", "--json").json["faces"] == 2
    gallery = Gallery("gallery", Recognizer("m.onnx", aligned=True))
    gallery.enroll("a", face(HER, 1))
    svface("forget", "a", "gallery", "--yes")

    Path("photos/a").rename("photos/visitor")
    for photo in "photos/visitor/0.jpg", Path("photos/visitor/0.jpg").read_bytes(), face(HER, 1):
        with pytest.raises(InputError, match=r"was erased from .*forgotten\.json"):
            gallery.enroll("visitor", [face(2, 0), photo])
    again = svface("enroll", "m.onnx", "photos", "gallery", "--aligned", "--json").json
    assert again["without_a_face"] == ["visitor"] and gallery.people == ["b"]
    assert again["skipped"] == ["visitor/0.jpg: `svface forget` has erased it or its person (forgotten.json)"]
    Path("gallery/forgotten.json").unlink()
    assert svface("enroll", "m.onnx", "photos", "gallery", "--aligned", "--json").json["added"] == ["visitor"]


def test_what_lies_within_a_set_is_erased_or_named_too(svface, aligned):
    svface(*CLEAN)
    svface("pack", "out/aligned", "out/cleaned/packed")
    shutil.copy("out/cleaned/decisions.csv", "out/cleaned/decisions-old.csv")
    Path("out/slurm-1.log").write_text(f"0.jpg: {NAME} (0.912)", "utf-8")
    named = svface("forget", NAME, "out", "--yes", "--json").json["cannot_erase"]
    left = ["out/cleaned/decisions-old.csv", "out/slurm-1.log"]
    assert holders("out", SPELLINGS) == left == [note.split(":")[0] for note in named if "their name" in note]


def test_a_mistyped_name_fails_also_where_a_cache_goes(svface, aligned):
    write_files(Path("out"), {f"teacher/{'a' * 16}-{'b' * 16}/000000.npy": b"rows"})
    with pytest.raises(InputError, match="Did you mean"):
        svface("forget", "Zoe OHara", "out", "--yes")


def test_a_set_whose_folder_has_their_number_stays(svface, tmp_path):
    for name, labels in ("first", ["1", "2"]), ("2", ["Al", "Bo"]):
        write_files(tmp_path / name, {f"{label}/0.jpg": face(at, 0) for at, label in enumerate(labels)})
    svface("pack", "first", "2", "out/packed")
    svface("forget", "2", "out/packed", "--yes")
    assert [person for person, _ in contents("out/packed")] == ["1", "Al", "Bo"]


def test_a_cleaned_set_without_its_sources_names_where_their_images_went(svface, aligned):
    svface(*CLEAN)
    Path("out/cleaned/sources.csv").unlink()  # as the first release wrote it
    (note,) = svface("forget", NAME, "out/cleaned", "--json").json["cannot_erase"]
    assert "which images of p03 were theirs" in note


def test_a_reader_never_takes_other_crops_from_a_changed_part(svface, aligned):
    images = open_images(Path("out/aligned"), Reading(patience=Patience(0)), people=True)
    svface("forget", "p09", "out/aligned", "--yes")
    with pytest.raises(Outage, match="has changed since the set was opened"):
        images.read(list(map(images.person, range(len(images)))).index("p09"))


def test_a_stored_mark_tells_that_a_numbered_set_is_svfaces(svface, tmp_path):
    folder = recordio_set(tmp_path / "set")
    shutil.copy(Path(__file__).with_name("packed_format_1.json"), folder / ".packed.json")
    left = [each for each in contents(folder) if each[0] != "2"]
    assert svface("forget", "2", folder, "--yes", "--json").json["images"] == 3
    assert contents(folder) == left


def test_a_busy_set_fails_the_command_and_not_the_other_places(svface, aligned):
    svface("pack", "out/aligned", "out/packed")
    with (
        locked(Path("out/aligned"), Job(), "aligning"),
        pytest.raises(InputError, match=r"(?s)may still be.*another job"),
    ):
        svface("forget", NAME, "out", "--yes")
    assert holders("out/aligned", SPELLINGS) and not holders("out/packed", SPELLINGS)


def test_an_unfinished_alignment_starts_anew_without_them(svface, aligned, monkeypatch):
    shutil.rmtree("out/aligned")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("svface.pipelines.prepare.align.run.summarise", lambda *_: 1 / 0)
        svface(*ALIGN)
    svface("forget", NAME, "out", "--yes")
    assert holders("out", SPELLINGS) == [] and not list(Path("out").rglob("*.rec"))
    assert svface(*ALIGN, "--json").json["identities"] == 20


def test_stored_sets_of_the_first_release_lose_one_person_after_the_other(svface, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "align/format_1", "aligned")
    shutil.unpack_archive(Path(__file__).parents[1] / "clean/format_1.zip", "unpacked")
    for folder in "aligned", next(Path("unpacked").rglob("cleaned.json")).parent:
        left = contents(folder)
        for name in list(dict(left))[:3]:
            svface("forget", name, folder, "--yes")
            left = [each for each in left if each[0] != name]
            assert not left or contents(folder) == left
        assert svface("forget", name, folder, "--json").json["places"] == []


# It forks once for each step that changes the disk, and that child is killed just before its step.
KILLER = """import itertools, os, shutil, signal, sys
from pathlib import Path
from svface.pipelines.prepare.forget.run import ForgetOptions, forget

def kill_at(step):
    steps = itertools.count()
    def hook(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for step in itertools.count(0, 7):
    shutil.copytree("out", folder := f"killed/{step}")
    if not os.fork():
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        kill_at(step)
        forget(ForgetOptions(sys.argv[1], [Path(folder)], images=[sys.argv[2]], erase=True))
        os._exit(0)
    print(code := os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    if code != -signal.SIGKILL:
        break
"""


def test_a_kill_at_any_step_leaves_each_set_whole_and_the_same_command_finishes(
    svface, everything, monkeypatch
):
    before = {name: contents(f"out/{name}") for name in SETS}
    crops = {file for name in SETS for person, file in before[name] if person == NAME}
    after = {name: [each for each in before[name] if each[1] not in crops] for name in SETS}
    shutil.rmtree("out/cache")
    ended = run([sys.executable, "-c", KILLER, NAME, STRAY], Path.cwd())
    *killed, last = map(int, ended.stdout.split())
    assert len(killed) > 8 and set(killed) == {-signal.SIGKILL} and last == 0, ended.stderr
    states = set()
    for folder in Path("killed").iterdir():
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder.absolute() / "cache"))
        shutil.copytree(folder, "read", ignore=shutil.ignore_patterns("cache"))  # reading completes a swap
        states.add(tuple([before[name], after[name]].index(contents(f"read/{name}")) for name in SETS))
        shutil.rmtree("read")
        svface("forget", NAME, folder, "--image", STRAY, "--yes")
        assert holders(folder, [*SPELLINGS, *crops]) == []
        assert {name: contents(folder / name) for name in SETS} == after
    assert len(states) == len(SETS) + 1
