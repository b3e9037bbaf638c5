import shutil
from types import SimpleNamespace
from unittest import mock

import pytest

from support.datasets import encode, people_folder, picture
from support.training import Run, configured, run_all
from svface.pipelines.checkpoints import history
from svface.pipelines.recognize.training_data import open_training_data, open_validation
from svface.pipelines.runtime.errors import InputError, Outage
from svface.pipelines.runtime.outages import Patience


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


def test_a_run_keeps_the_people_that_the_first_release_gave_it(tmp_path):
    """The fingerprint is what release 0.1.0 gives these files, of which it makes five identities."""
    for name in (
        "Ann Lee/a/1.jpg",
        "Ann Lee/b/1.jpg",
        "Ann  Lee/1.jpg",
        " /1.jpg",
        "#recycle/1.jpg",
        "Bo Li/1.jpg",
        "Cy/1.jpg",
    ):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(name.encode())
    config = configured(tmp_path / "set", tmp_path / "run", "data.exclude=[Cy,Bo\xa0Li]")
    saved = SimpleNamespace(
        fingerprint="6ae73fcec539abda9f0eb9002b31f1cf63baae68fe29a2fc2b524dfabf7596ee", config={}, parts=[]
    )
    with mock.patch.object(history, "newest_manifest", return_value=saved):
        assert open_training_data(config).num_classes == 5
    with pytest.raises(InputError, match="--person-depth"):
        open_training_data(config)


def test_photos_are_no_validation_set(tmp_path):
    people_folder(tmp_path, people=2, side=250)
    pairs = "person_000/0.jpg person_000/1.jpg 1\nperson_000/0.jpg person_001/1.jpg 0\n"
    (tmp_path / "pairs.txt").write_text(pairs * 10)
    with pytest.raises(InputError, match=r"seem to be photos.*svface align"):
        open_validation(configured(tmp_path, tmp_path / "run", f"data.val={tmp_path}/pairs.txt"), Patience())
