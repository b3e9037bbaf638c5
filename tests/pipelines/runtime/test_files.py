import os
import signal
import subprocess
import sys

import pytest

from svface.pipelines.runtime.errors import InputError
from svface.pipelines.runtime.files import atomic, remove_drafts

pytestmark = pytest.mark.quick


def test_a_file_appears_only_when_whole(tmp_path):
    target = tmp_path / "new" / "model.onnx"
    with atomic(target) as draft:
        draft.write_text("whole")
        assert not target.exists()
    assert [path.read_text() for path in target.parent.iterdir()] == ["whole"]


def test_a_failure_keeps_the_older_file_and_leaves_nothing(tmp_path):
    target = tmp_path / "model.onnx"
    target.write_text("older")
    with pytest.raises(ZeroDivisionError), atomic(target) as draft:
        draft.write_text("half")
        raise ZeroDivisionError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_a_folder_never_replaces_one_with_files(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "mine.txt").write_text("mine")
    with pytest.raises(InputError, match="set: cannot be written"), atomic(tmp_path / "set") as draft:
        draft.mkdir()
        (draft / "train.rec").write_text("new")
    assert [path.name for path in tmp_path.rglob("*")] == ["set", "mine.txt"]


WRITER = """
import pathlib, signal, sys, time
from svface.pipelines.runtime.files import atomic
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
with atomic(pathlib.Path(sys.argv[1])) as draft:
    draft.mkdir()
    (draft / "train.rec").write_text("half")
    print(flush=True)
    time.sleep(600)
"""


def write(target):
    with atomic(target) as draft:
        draft.write_text("whole")
    return sorted(path.name for path in target.parent.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_no_draft_and_that_of_a_kill_goes_with_the_next_write(tmp_path, number):
    command = [sys.executable, "-c", WRITER, tmp_path / "set"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        while_it_lives = write(tmp_path / "set")
        writer.send_signal(number)
    assert len(while_it_lives) == 2 and writer.returncode == -number
    assert len(list(tmp_path.iterdir())) == 1 + (number == signal.SIGKILL)
    assert write(tmp_path / "set") == ["set"]


def test_another_hosts_draft_goes_only_after_it_has_lain_still(tmp_path):
    busy, still = (f".a.0000000{digit}-1-12345678.partial.npz" for digit in "01")
    kept = sorted([busy, ".a.mine.partial.npz", ".b.12345678.partial.npz", "a.npz"])
    for name in *kept, still, ".a.12345678.partial.npz":
        (tmp_path / name).touch()
    os.utime(tmp_path / still, (0, 0))
    assert write(tmp_path / "a.npz") == kept


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("before", [0o600, 0o640, 0o664])
def test_a_rewritten_file_keeps_its_mode_and_its_draft_is_private(tmp_path, before):
    (target := tmp_path / "faces.npz").touch()
    target.chmod(before)
    with atomic(target) as draft:
        draft.write_text("new")
        assert mode(draft.parent) == 0o700
    assert mode(target) == before


@pytest.mark.parametrize(
    ("closed", "given", "expected"),
    [
        ("home/photos", 0o755, 0o755),
        ("home/photos", 0o750, 0o750),
        ("home/photos", 0o700, 0o700),
        ("home/photos/anna", 0o700, 0o700),
        ("home/photos/anna/1.jpg", 0o600, 0o700),
        ("home", 0o700, 0o700),
        ("home", 0o711, 0o755),
        (".", 0o700, 0o755),  # it guards the output too
    ],
)
def test_an_output_is_no_more_open_than_its_source(tmp_path, usual_umask, closed, given, expected):
    (tmp_path / "home/photos/anna").mkdir(parents=True)
    (tmp_path / "home/photos/anna/1.jpg").touch()
    (tmp_path / closed).chmod(given)
    with atomic(out := tmp_path / "set", [tmp_path / "home/photos"]) as draft:
        draft.mkdir()
        (draft / "train.rec").touch()
    assert (mode(out), mode(out / "train.rec")) == (expected, expected & 0o666)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to give files another group")
def test_another_groups_access_is_kept_and_is_not_given_to_the_own_group(tmp_path, usual_umask):
    (source := tmp_path / "faces.rec").touch(0o640)
    os.chown(source, -1, os.getegid() + 1)
    for target in source, tmp_path / "new.npz":
        with atomic(target, [source]) as draft:
            draft.touch()
    assert (mode(source), source.stat().st_gid) == (0o640, os.getegid() + 1)
    assert mode(tmp_path / "new.npz") == 0o600


def test_only_drafts_are_removed_as_drafts(tmp_path):
    for name in ".notes.partial", ".a.12345678.partial.npz":
        (tmp_path / name).touch()
    remove_drafts(list(tmp_path.iterdir()))
    assert [path.name for path in tmp_path.iterdir()] == [".notes.partial"]


@pytest.mark.parametrize("given", ["many", "links"])
def test_private_photos_are_noticed_among_many_folders_and_behind_links(
    tmp_path, usual_umask, monkeypatch, given
):
    monkeypatch.setattr("svface.pipelines.runtime.permissions.SAMPLED_ENTRIES", 5)
    for person in range(6):
        (folder := tmp_path / f"many/{person}").mkdir(parents=True)
        (folder / "1.jpg").touch(0o600)
    (tmp_path / "vault/anna").mkdir(parents=True)
    (tmp_path / "vault").chmod(0o700)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/anna").symlink_to(tmp_path / "vault/anna")
    with atomic(out := tmp_path / "faces.npz", [tmp_path / given]) as draft:
        draft.touch()
    assert mode(out) == 0o600
