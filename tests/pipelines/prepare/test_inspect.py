import pytest

from support.datasets import face_records, people_folder, write_records
from svface import InputError
from svface.pipelines.prepare import inspect
from svface.pipelines.prepare.inspect import inspect_data

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("layout", "images", "identities", "problems"),
    [
        ("classic", 12, 4, []),
        ("split_records", 12, 4, []),
        ("negative_label", 11, 4, ["key 4 at offset 13112: its label is -1"]),
        ("bad_images", 10, 4, ["key 2 at offset 6536", "key 7 at offset 23028"]),
        ("cut_short", 9, 3, ["key 9 at offset 32516: the file ends", "key 10", "key 11"]),
    ],
)
def test_sets_written_by_mxnet(real_data, layout, images, identities, problems):
    found = inspect_data(real_data / "formats/recordio" / layout)
    assert (found.images, found.identities, found.sizes) == (images, identities, {"112x112": images})
    assert all(part in problem for part, problem in zip(problems, found.problems, strict=True))


def test_a_person_with_no_usable_image_does_not_count(tmp_path):
    people_folder(tmp_path)
    for name in "person_004/0.jpg", "person_001/0.jpg", "loose.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"")
    (tmp_path / "person_002/gone.jpg").symlink_to("absent")
    found = inspect_data(tmp_path)
    assert (found.images, found.identities, found.broken) == (11, 4, 3)
    assert found.images_per_identity == {"fewest": 2, "median": 3, "most": 3}
    parts = "loose.jpg", "person_001/0.jpg: the image is empty", "gone.jpg: the file cannot", "person_004"
    assert all(part in problem for part, problem in zip(parts, found.problems, strict=True))


def test_a_flood_of_problems_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(inspect, "MAX_PROBLEMS", 2)
    found = inspect_data(write_records(tmp_path, [(-1, file) for _, file in face_records()]))
    assert (found.images, found.identities, found.broken, found.problems[2:]) == (0, 0, 12, ["and 10 more"])


def test_the_command_fails_after_its_result_if_no_image_is_usable(svface, tmp_path, capfd):
    with pytest.raises(InputError, match="has no usable image"):
        svface("inspect", write_records(tmp_path, [(0, b"no image")]))
    assert "0 usable images" in capfd.readouterr().out
