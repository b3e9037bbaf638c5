import pytest

from support.datasets import people_folder
from svface import InputError
from svface.pipelines.data.forgotten import without_forgotten
from svface.pipelines.data.open_images import open_images

# As users have it, so never write it again: the person `person_001` and the image `person_002/0.jpg`.
STORED = (
    '{"version": 1, "salt": "00", "people": ["29dbc1fd20d46a603fb9396ab3326bf6"], '
    '"images": ["3e96bc078b0bfc8c1c99031c4f035ae6"]}'
)


def test_a_stored_record_keeps_its_people_and_images_out_and_says_so(tmp_path, caplog):
    images = open_images(people_folder(tmp_path / "people", people=3, shots=2), people=True)
    assert without_forgotten(images, tmp_path) is images
    (tmp_path / "forgotten.json").write_text(STORED)
    left = without_forgotten(images, tmp_path)
    assert [left.name(at) for at in range(len(left))] == [
        "person_000/0.jpg",
        "person_000/1.jpg",
        "person_002/1.jpg",
    ]
    assert (left.people, left.labels.tolist()) == (["person_000", "person_002"], [0, 0, 1])
    assert "still has 3 image(s)" in caplog.text and "person_001" not in caplog.text
    (tmp_path / "forgotten.json").write_text(STORED[:-9])
    with pytest.raises(InputError, match="erased people could return"):
        without_forgotten(images, tmp_path)
