import os
import signal
import subprocess
import sys

import pytest

from svface.pipelines.runtime.errors import InputError
from svface.pipelines.runtime.files import atomic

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
