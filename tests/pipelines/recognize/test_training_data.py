import shutil

import pytest

from support.datasets import encode, people_folder, picture
from support.training import Run, configured, run_all
from svface.pipelines.recognize.training_data import open_training_data
from svface.pipelines.runtime.errors import InputError, Outage


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    config = configured(
        people_folder(folder / "set"), folder / "run", "train.steps=1", "data.outage_seconds=0"
    )
    assert run_all(1, Run(config))[0].value.step == 1
    return config


@pytest.fixture
def data(trained):
    yield (folder := trained.data.train[0])
    shutil.rmtree(folder, ignore_errors=True)
    people_folder(folder)


def test_a_run_keeps_to_the_kinds_of_image_that_it_began_with(trained, data, tmp_path, caplog):
    """Release 0.1.0 gave a folder with such files the fingerprint that it has without them."""
    before = open_training_data(trained).fingerprint
    (data / "gifs").mkdir()
    (data / "gifs/0.gif").write_bytes(encode(picture(9), "GIF"))
    (data / "person_001/3.avif").write_bytes(encode(picture(1), "AVIF"))
    assert open_training_data(trained).fingerprint == before and "keeps to the kinds" in caplog.text
    fresh = open_training_data(configured(data, tmp_path))
    assert (len(fresh), fresh.num_classes) == (14, 5)


@pytest.mark.parametrize(
    ("gone", "cause"), [("", "files missing"), ("person_002", "only 3 of the 4 identities")]
)
def test_data_that_is_missing_at_a_resume_is_an_outage(trained, data, gone, cause):
    shutil.rmtree(data / gone)
    with pytest.raises(Outage, match=cause):
        open_training_data(trained)


def test_another_path_that_is_missing_is_a_mistake(trained, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_training_data(configured(tmp_path / "typo", trained.out))
