from pathlib import Path
from types import SimpleNamespace

import pytest

from svface import InputError
from svface.pipelines.runtime.files import writing
from svface.pipelines.runtime.temporary import temporary_folder

pytestmark = pytest.mark.quick


def test_a_full_tmpdir_is_named_and_another_full_disk_is_not_taken_for_it(monkeypatch):
    fill = Path("/dev/full").write_text
    with pytest.raises(OSError, match="No space"), temporary_folder():
        fill("x")
    with pytest.raises(InputError, match="TMPDIR"), temporary_folder() as folder, writing(Path(folder, "a")):
        fill("x")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(InputError, match=r"is full.*TMPDIR"), temporary_folder():
        fill("x")
