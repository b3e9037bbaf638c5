import pytest

from svface.pipelines.runtime.errors import InputError
from svface.pipelines.runtime.files import atomic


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
