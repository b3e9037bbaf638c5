"""`align --update`. What it must give is always taken from a fresh alignment."""

import itertools
import os
import random
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from support.datasets import encode
from support.images import names_in
from support.photos import portraits, scene
from support.training import run_all
from svface.pipelines.data.forgotten import Forgotten
from svface.pipelines.data.photos.images import decode_image, encode_jpeg
from svface.pipelines.prepare.align import parts
from svface.pipelines.prepare.align.options import AlignOptions
from svface.pipelines.prepare.align.run import Changes, align
from svface.pipelines.prepare.pack import pack
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.job import Job


@pytest.fixture
def options(tmp_path):
    """For an update of 40 photos, in two parts. Landmarks are listed for photos that do not exist yet."""
    portraits(tmp_path / "photos", ["=a", "b", "c", "d", "e"], shots=10)
    (tmp_path / "photos/=a").rename(tmp_path / "later")
    options = AlignOptions(tmp_path / "photos", tmp_path / "out", landmarks=tmp_path / "landmarks.txt")
    align(options)
    return replace(options, update=True)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fresh(options):
    shutil.rmtree(out := options.out.with_name("fresh"), ignore_errors=True)
    align(replace(options, out=out, update=False, allow_drop=False))
    return files(out)


def add_a_person(options):
    options.out.with_name("later").rename(options.photos / "=a")


@pytest.mark.quick
def test_only_what_is_new_or_changed_is_decoded(options, monkeypatch):
    photos, decoded, read_photo = options.photos, [], parts.read_photo
    add_a_person(options)
    (photos / "b/0.jpg").unlink()
    before = (changed := photos / "c/0.jpg").stat()
    changed.write_bytes(changed.read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))  # of the same size
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    (photos / "d/0.jpg").touch()
    with pytest.raises(InputError, match="Add --update"):
        align(replace(options, update=False))
    monkeypatch.setattr(parts, "read_photo", lambda file: decoded.append(file) or read_photo(file))
    assert align(options).update == Changes(aligned=11, dropped=1) and len(decoded) == 11
    assert files(options.out) == fresh(options)

    written = (options.out / "aligned.json").stat().st_mtime_ns
    assert align(options).update == Changes() and (options.out / "aligned.json").stat().st_mtime_ns == written


def test_any_changes_give_what_a_fresh_alignment_does(options):
    rng, options = random.Random(0), replace(options, allow_drop=True)
    add_a_person(options)
    originals = {path: path.read_bytes() for path in sorted(options.photos.glob("*/*"))}
    paths = [*originals, options.photos / "loose.jpg", options.photos / "b/unmarked.jpg"]
    for share_gone in 0.1, 0.8, 0.1, 0.5, 0:
        for path in rng.sample(paths, 30):
            path.unlink(missing_ok=True)
            if rng.random() > share_gone:
                path.write_bytes(rng.choice([b"junk", *originals.values()]))
        rows = [row.split("\t") for row in options.landmarks.read_text().splitlines()]
        rng.choice(rows)[1] = str(45 + share_gone)
        options.landmarks.write_text("\n".join(map("\t".join, rows)))
        align(options)
        assert files(options.out) == fresh(options)


def test_the_detector_does_not_run_again_for_moved_turned_or_faceless_photos(tmp_path):
    portraits(photos := tmp_path / "photos", "abc")
    (photos / "b/0.jpg").write_bytes(encode_jpeg(np.rot90(decode_image((photos / "b/0.jpg").read_bytes()))))
    (photos / "b/blank.png").write_bytes(encode(np.zeros((90, 90, 3), np.uint8), "PNG"))
    first = align(options := AlignOptions(photos, tmp_path / "out", update=True))
    assert (first.update, first.turned, first.reasons) == (None, 1, {"no face": 1})
    options = replace(options, photos=shutil.copytree(photos, tmp_path / "moved"))
    (options.photos / "c/0.jpg").rename(options.photos / "a/2.jpg")
    (options.photos / "a/new.jpg").write_bytes(encode(scene((80, 80, 0.8), seed=9)[0]))
    assert align(options).update.aligned == 1 and files(options.out) == fresh(options)
    with pytest.raises(InputError, match=r"--side was 112 and is now 120\. Choose a new folder"):
        align(replace(options, side=120))


def test_a_kill_at_any_rename_leaves_the_old_set_or_the_new(options, tmp_path, monkeypatch):
    def packed(folder):
        pack(folder, to := tmp_path / f"packed-{folder.name}")
        return files(to)

    old, rename, copies = packed(options.out), Path.replace, []
    add_a_person(options)

    def copying(draft, target):
        rename(draft, target)
        copies.append(shutil.copytree(options.out, tmp_path / f"copy-{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        align(options)
    expected, new = fresh(options), packed(tmp_path / "fresh")
    assert [state for state, _ in itertools.groupby(map(packed, copies))] == [old, new]
    for copy in copies:
        align(replace(options, out=copy))
        assert files(copy) == expected, copy.name


def stop(options):
    def has_a_part():
        return (options.out / ".updating/.aligning/000000.json").exists()

    with pytest.raises(Stopped):
        align(options, Job(should_stop=has_a_part))


def test_a_stopped_update_resumes_on_other_ranks_unless_the_photos_have_changed(options):
    add_a_person(options)
    stop(options)
    assert len(names_in(options.out)) == 40
    (resumed,) = run_all(2, partial(align, options))
    assert "Resuming after 32" in resumed.log and files(options.out) == fresh(options)

    (options.photos / "b/0.jpg").unlink()
    stop(options)
    shutil.copyfile(options.photos / "c/1.jpg", options.photos / "b/1.jpg")
    align(options)
    assert files(options.out) == fresh(options)


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_much_of_a_set_is_dropped_only_when_asked(options, lose):
    before = files(options.out)
    for path in (options.photos / "c").iterdir():
        lose(path)
    add_a_person(options)  # which makes up for the number
    with pytest.raises(InputError, match=r"drop 10 of its 40 crops, such as that of c/0\.jpg.*--allow-drop"):
        align(options)
    assert files(options.out) == before
    assert align(replace(options, allow_drop=True)).update.dropped == 10
    assert files(options.out) == fresh(options)


def test_an_erased_person_does_not_come_back(options, caplog):
    (forgotten := Forgotten()).add(["=a"], [])
    (options.out / "forgotten.json").write_text(forgotten.model_dump_json())
    before = files(options.out)
    add_a_person(options)
    assert align(options).update == Changes() and "still has 10 image(s)" in caplog.text
    assert files(options.out) == before


def test_a_set_of_the_first_release_is_aligned_anew_once(tmp_path):
    portraits(tmp_path / "photos", "aé")
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "out")
    options = AlignOptions(tmp_path / "photos", tmp_path / "out", landmarks=tmp_path / "landmarks.txt")
    assert align(options := replace(options, update=True)).update == Changes(aligned=4)
    assert files(options.out) == fresh(options) and align(options).update == Changes()


def test_a_set_with_stamps_of_format_1_keeps_its_crops(tmp_path):
    """Never write stamps_1.zip again: users have such sets."""
    shutil.unpack_archive(Path(__file__).with_name("stamps_1.zip"), tmp_path)
    (tmp_path / "photos/b").rename(tmp_path / "photos/c")
    (marks := tmp_path / "landmarks.txt").write_text(marks.read_text().replace("b/", "c/"))
    options = AlignOptions(
        tmp_path / "photos", tmp_path / "out", landmarks=marks, update=True, allow_drop=True
    )
    assert align(options).update.aligned == 0 and names_in(options.out) == ["a/0.jpg", "c/0.jpg"]
