import subprocess
import sys

import numpy as np
import pytest
import torch

from support.datasets import encode, picture
from support.images import embed_crops, embed_photos
from support.models import settled_model
from support.photos import portraits, scene
from svface.pipelines.models.files.onnx import export_onnx
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.prepare.align.options import AlignOptions
from svface.pipelines.prepare.align.run import align
from svface.pipelines.prepare.pack import pack
from svface.pipelines.runtime.errors import InputError

NAMES = [f"José 王/{shot:02}.PNG" for shot in range(35)]  # more than a batch
PIXELS = np.stack([picture(shot) for shot in range(35)])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "faces" / "José 王").mkdir(parents=True)
    for name, image in zip(NAMES, PIXELS, strict=True):
        (tmp_path / "faces" / name).write_bytes(encode(image, "PNG"))
    return tmp_path / "faces"


@pytest.fixture
def model(tmp_path):
    save_model(*settled_model(), path := tmp_path / "m.safetensors")
    return path


@pytest.mark.parametrize("flip", [True, False])
@pytest.mark.parametrize(("name", "write"), [("m.safetensors", save_model), ("m.onnx", export_onnx)])
def test_a_folder_is_embedded_with_the_models_own_scaling(tmp_path, folder, name, write, flip):
    backbone, settings = settled_model(mean=90, std=60)
    write(backbone, settings, tmp_path / name)
    embed_crops(tmp_path / name, folder, tmp_path / "out.npz", flip=flip)

    images = (torch.from_numpy(PIXELS).permute(0, 3, 1, 2) - 90.0) / 60
    raw = backbone.eval()(images) + (backbone(images.flip(3)) if flip else 0)
    with np.load(tmp_path / "out.npz", allow_pickle=False) as saved:
        assert saved["paths"].tolist() == NAMES
        assert saved["embeddings"].dtype == np.float32
        np.testing.assert_allclose(
            saved["embeddings"], (raw / raw.norm(dim=1, keepdim=True)).detach(), atol=1e-5
        )


def test_another_size_is_resized_with_a_notice(tmp_path, model, folder, caplog):
    (folder / "photo.jpg").write_bytes(encode(picture(0, side=250)))
    assert embed_crops(model, folder, tmp_path / "out.npz").images == 36
    assert "1 of 36 images" in caplog.text


def test_every_broken_image_is_named_and_nothing_is_written(tmp_path, model, folder):
    (folder / "cut.jpg").write_bytes(encode(picture(0))[:400])
    (folder / "empty.jpg").touch()
    with pytest.raises(InputError, match=r"(?s)2 of 37 images.*cut\.jpg.*empty\.jpg"):
        embed_crops(model, folder, tmp_path / "out.npz")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["faces", "m.safetensors"]


def saved(embedded):
    with np.load(embedded.path) as arrays:
        return arrays["paths"].tolist(), arrays["embeddings"]


def test_an_aligned_set_gives_its_crops_under_the_names_of_their_photos(tmp_path):
    save_model(*settled_model(side=112), model := tmp_path / "m.safetensors")
    portraits(tmp_path / "photos", ["a", "b"])
    (tmp_path / "photos/a/00.jpg").write_bytes(b"no photo")
    align(AlignOptions(tmp_path / "photos", tmp_path / "crops"))
    names, expected = saved(embed_photos(model, tmp_path / "photos", tmp_path / "photos.npz"))
    for embed in embed_photos, embed_crops:
        paths, rows = saved(embed(model, tmp_path / "crops", tmp_path / "crops.npz"))
        assert paths == names == ["a/0.jpg", "a/1.jpg", "b/0.jpg", "b/1.jpg"]
        assert (rows @ expected.T).argmax(1).tolist() == [0, 1, 2, 3]

    above = embed_photos(model, tmp_path, tmp_path / "above.npz")
    assert saved(above)[0] == [f"photos/{name}" for name in names]
    assert "the aligned set crops" in above.left_out[0]
    (tmp_path / "crops/sources.csv").unlink()  # as in a set of the first release
    assert saved(embed_photos(model, tmp_path / "crops", tmp_path / "old.npz"))[0] == [
        "a/0",
        "a/1",
        "b/2",
        "b/3",
    ]


def test_recordio_gives_what_its_folder_does_and_a_corrupt_record_is_named(tmp_path, model, folder):
    pack(folder, tmp_path / "set")
    _, expected = saved(embed_crops(model, folder, tmp_path / "folder.npz"))
    records = bytearray((tmp_path / "set/train.rec").read_bytes())
    at = records.index(b"IDAT") + 4
    records[at : at + 16] = bytes(16)
    (tmp_path / "set/train.rec").write_bytes(records)
    for path in tmp_path / "set", tmp_path / "set/train.rec":
        embedded = embed_crops(model, path, tmp_path / "set.npz")
        paths, rows = saved(embedded)
        assert paths == [f"José 王/{key}" for key in range(1, 35)]
        np.testing.assert_allclose(rows, expected[1:], atol=1e-5)
        assert len(embedded.skipped) == 1 and "José 王/0: unreadable" in embedded.skipped[0]


def test_recordio_of_whole_photos_goes_through_the_detector(tmp_path, model):
    portraits(tmp_path / "photos", ["a", "b"])
    pack(tmp_path / "photos", tmp_path / "set")
    first, second = (
        saved(embed_photos(model, tmp_path / name, tmp_path / "out.npz"))[1] for name in ("photos", "set")
    )
    np.testing.assert_array_equal(first, second)


def test_files_that_are_no_images_are_counted(tmp_path, model, folder, caplog):
    (folder / "clip.mov").touch()
    (note,) = embed_crops(model, folder, tmp_path / "out.npz").left_out
    assert "1 file(s) ending in .mov" in note and note in caplog.text


def test_embedding_needs_no_training_library():
    loaded = "bool({'deepspeed', 'nvidia.dali'} & set(sys.modules))"
    code = f"import sys, svface.pipelines.recognize.verify; sys.exit({loaded})"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_new_and_changed_images_are_embedded_again(tmp_path, model):
    folder, out, fresh = tmp_path / "photos", tmp_path / "out.npz", tmp_path / "fresh.npz"
    folder.mkdir()

    def put(name, face):
        (folder / name).write_bytes(encode(scene((56, 56, 1), height=112, width=112, seed=face)[0], "PNG"))

    def arrays(path):
        with np.load(path) as archive:
            return dict(archive)

    for face, name in enumerate(["b.png", "c.png", "d.png", "gone.png"]):
        put(name, face)
    embed_crops(model, folder, out)
    marked = arrays(out)
    np.savez(out, **marked | {"embeddings": -marked["embeddings"]})  # the sign shows which rows are kept
    put("a.png", 4), put("c.png", 5), (folder / "gone.png").unlink()

    for flip, signs in (True, [1, -1, 1, -1]), (True, [1, -1, 1, -1]), (False, [1, 1, 1, 1]):
        fresh.unlink(missing_ok=True)
        embed_crops(model, folder, out, flip), embed_crops(model, folder, fresh, flip)
        updated, expected = arrays(out), arrays(fresh)
        assert updated["paths"].tolist() == ["a.png", "b.png", "c.png", "d.png"]
        np.testing.assert_allclose(updated["embeddings"].T, expected["embeddings"].T * signs, atol=1e-5)
        np.testing.assert_allclose(updated["quality"], expected["quality"], atol=1e-4)

    np.savez(
        out, **updated | {"embeddings": updated["embeddings"][1:]}
    )  # rows that no longer fit the digests
    embed_crops(model, folder, out, flip=False)
    np.testing.assert_allclose(arrays(out)["embeddings"], expected["embeddings"], atol=1e-5)
