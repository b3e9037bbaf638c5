import pytest
from filelock import SoftFileLock

from svface import InputError
from svface.pipelines.inference.gallery.store import changing
from svface.pipelines.runtime.job import Job
from svface.pipelines.runtime.lock import locked, require_own_lock


@pytest.mark.parametrize("name", [".lock", ".owner"])
def test_a_users_file_under_the_name_of_a_lock_is_kept(tmp_path, name):
    (tmp_path / name).write_text("Anna, until March")
    for hold in locked(tmp_path, Job.without_torch(), "training"), changing(tmp_path):
        with pytest.raises(InputError, match=f"{name}: is not svface's"), hold:
            pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Anna, until March"]


def test_the_locks_of_any_file_system_are_svfaces_own(tmp_path):
    with locked(tmp_path / "usual", Job.without_torch(), "training"), SoftFileLock(tmp_path / ".lock"):
        require_own_lock(tmp_path / "usual")
        require_own_lock(tmp_path)
