"""A folder of people as a laptop leaves it gives every command what a clean one does."""

import shutil

import numpy as np
import pytest

from support.datasets import encode, picture
from support.images import embed_crops
from support.models import settled_model
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.prepare.align.options import AlignOptions
from svface.pipelines.prepare.align.run import align
from svface.pipelines.prepare.inspect import inspect_data
from svface.pipelines.prepare.pack import pack

PHOTOS = ["Ada King/1.JPG", "Ada King/trip/day 2/b.Jpeg", "King, Ben/a,b.jpg", "linked/1.jpg", "李 明/一.jpg"]
NAMES = ["Ada King", "King, Ben", "linked", "李 明"]
LITTER = ".DS_Store", "Thumbs.db", "Ada King/._1.JPG", "Ada King/Thumbs.db", "__MACOSX/Ada King/1.JPG"


@pytest.fixture
def people(tmp_path):
    folder = tmp_path / "people"
    for number, name in enumerate([*PHOTOS, *LITTER]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode(picture(number, side=112)) if name in PHOTOS else b"\0\5\x16\7")
    (folder / "nobody" / "yet").mkdir(parents=True)
    (folder / "linked").symlink_to(shutil.move(folder / "linked", tmp_path / "elsewhere"))
    for link, target in ("Ada King/up", folder), ("circle", "circle"), ("gone", "nowhere"):
        (folder / link).symlink_to(target)
    before = {path: path.lstat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    yield folder
    # So the data may be read-only, which permissions could not show to root.
    assert before == {path: path.lstat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_inspect_and_pack(people, tmp_path):
    found, packed = inspect_data(people), pack(people, tmp_path / "packed")
    assert (found.images, found.identities, found.problems, packed.skipped) == (5, 4, [], [])
    for path in people, tmp_path / "packed":
        dataset = open_dataset([path])
        assert dataset.sources[0].names() == NAMES
        assert [r.read() for r in map(dataset.record, range(5))] == [
            (people / p).read_bytes() for p in PHOTOS
        ]


def test_align(people, tmp_path):
    (tmp_path / "points.txt").write_text("".join(f"{p}\t38 52 74 52 56 72 42 92 71 92\n" for p in PHOTOS))
    aligned = align(AlignOptions(people, tmp_path / "crops", landmarks=tmp_path / "points.txt"))
    assert (aligned.images, aligned.skipped) == (5, 0)
    assert open_dataset([tmp_path / "crops"]).sources[0].names() == NAMES


def test_embed(people, tmp_path):
    save_model(*settled_model(), tmp_path / "model.safetensors")
    assert np.load(embed_crops(tmp_path, people, tmp_path / "faces.npz").path)["paths"].tolist() == PHOTOS
