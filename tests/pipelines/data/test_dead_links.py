import pytest

from support.datasets import people_folder
from svface.pipelines.data.dataset import Dataset
from svface.pipelines.data.open_images import open_images
from svface.pipelines.data.photos.reading import Reading
from svface.pipelines.runtime.errors import Outage
from svface.pipelines.runtime.outages import Patience


@pytest.fixture
def linked(tmp_path):
    """Six linked people, the last four on `tmp_path / "volume"`."""
    people_folder(tmp_path / "local", 6)
    people_folder(tmp_path / "volume", 6)
    (folder := tmp_path / "linked").mkdir()
    for person in range(6):
        name = f"person_{person:03}"
        (folder / name).symlink_to(tmp_path / ("local" if person < 2 else "volume") / name)
    return folder


def test_nobody_on_a_lost_volume_escapes_exclusion(linked, tmp_path, caplog):
    train, reading = [people_folder(tmp_path / "train", 8)], Reading(patience=Patience(0))
    (linked / "left over").symlink_to("nowhere")
    (linked / "notes.txt").touch()
    assert Dataset(train, [str(linked)], reading).num_classes == 2
    assert "1 link(s) that lead nowhere" in caplog.text and "notes.txt" in caplog.text
    (tmp_path / "volume").rename(tmp_path / "away")
    with pytest.raises(Outage, match=r"data\.exclude: .* 4 of its links lead into folders"):
        Dataset(train, [str(linked)], reading)


def test_a_folder_to_embed_names_its_dead_links_and_waits_for_a_lost_volume(linked, tmp_path, caplog):
    (linked / "left over").symlink_to("nowhere")
    assert len(open_images(linked)) == 18
    assert "left out 1 link(s) that lead nowhere, such as left over" in caplog.text
    (tmp_path / "volume").rename(tmp_path / "away")
    with pytest.raises(Outage, match="4 of its links lead into folders"):
        open_images(linked, Reading(patience=Patience(0)))
