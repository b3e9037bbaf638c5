import os
import shutil

import pytest

from support.cleaning import write_files
from svface.pipelines.runtime.errors import InputError
from svface.pipelines.runtime.swap import finish_swap, swapping

pytestmark = pytest.mark.quick

OLD = {"a": b"old", "notes": b"mine", "parts/0": b"old", "parts/1": b"old", "gone/0": b"old"}
CHANGED = {"a": b"new", "parts/0": b"new", "more/0": b"new"}
NEW = CHANGED | {"notes": b"mine"}


def visible(folder):
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return {name: (folder / name).read_bytes() for name in names if name[0] != "."}


def test_a_kill_at_any_step_leaves_the_old_files_or_the_new(tmp_path, monkeypatch):
    folder, copies = write_files(tmp_path / "set", OLD), []
    (folder / "a").chmod(0o600)

    def after_a_copy(step):
        def run(*arguments, **options):
            copies.append(shutil.copytree(folder, tmp_path / f"copy-{len(copies)}"))
            return step(*arguments, **options)

        return run

    with monkeypatch.context() as patch:
        for name in "replace", "unlink", "rmdir":
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        with swapping(folder, ["parts/0", "parts/1", "gone/0"]) as new:
            write_files(new, CHANGED)
    assert visible(folder) == NEW and sorted(os.listdir(folder)) == ["a", "more", "notes", "parts"]  # noqa: PTH208
    assert (folder / "a").stat().st_mode & 0o777 == 0o600
    for copy in copies:
        finish_swap(copy)
    assert len(copies) > 8 and [visible(copy) for copy in copies] == [OLD, *[NEW] * (len(copies) - 1)]


def test_a_failure_changes_nothing(tmp_path):
    with pytest.raises(KeyError), swapping(write_files(tmp_path, OLD), ["a"]) as new:
        write_files(new, CHANGED)
        raise KeyError
    assert visible(tmp_path) == OLD and not list(tmp_path.glob(".*"))


def test_a_swap_that_came_with_a_set_stays_inside_it(tmp_path):
    write_files(tmp_path, {"home/file": b"mine", "set/.swap/new/parts/file": b"theirs"})
    (tmp_path / "set/parts").symlink_to("../home")
    with pytest.raises(InputError, match="leads out of"):
        finish_swap(tmp_path / "set")
    assert (tmp_path / "home/file").read_bytes() == b"mine"
