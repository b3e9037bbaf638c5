"""A gallery knows its faces' photos, so it can list them, drop one, and move to another model."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.datasets import encode, people_folder, picture
from support.models import pooling_model
from support.photos import portraits
from svface import Gallery, InputError, Recognizer
from svface.pipelines.inference.gallery import open_gallery, rebuild

PLAIN = "--aligned", "--no-flip"


@pytest.fixture
def embed(tmp_path):
    """The new model's embeddings, which have another dimension than the old one's."""
    pooling_model(tmp_path / "old.onnx")
    return pooling_model(tmp_path / "new.onnx", seed=1, dim=24)


def opened(model="new.onnx"):
    return Gallery("g", Recognizer(model, aligned=True, flip=False))


@pytest.mark.quick
def test_a_rebuild_names_whom_it_leaves_behind_and_the_next_one_fetches_them(svface, embed, tmp_path):
    people = people_folder(tmp_path / "people", people=4, shots=2)
    svface("enroll", "old.onnx", "people", "g", *PLAIN)
    opened("old.onnx").enroll("from pixels", picture(9))
    (people / "person_001").rename("away")
    (people / "person_002/0.jpg").write_bytes(encode(picture(7)))

    before = Path("g/gallery.safetensors").read_bytes()
    with pytest.raises(InputError, match=r"4 of its 9 faces cannot be carried over.*--allow-drop"):
        svface("enroll", "new.onnx", "g", "--rebuild", "--no-flip")
    assert Path("g/gallery.safetensors").read_bytes() == before
    done = svface("enroll", "new.onnx", "g", "--rebuild", "--allow-drop", "--no-flip", "--json").json
    assert (done["people"], done["faces"], done["not_carried_over"]) == (3, 5, ["from pixels", "person_001"])
    assert len(done["skipped"]) == 4 and "person_002/0.jpg: it is no longer the photo" in str(done["skipped"])
    (rows, names), faces = opened().embeddings(), opened().faces()
    assert names == [Path(face.photo).parent.name for face in faces if not face.waiting]
    np.testing.assert_allclose(rows, embed([Image.open(face.photo) for face in faces[:5]]), atol=1e-5)
    with pytest.raises(InputError, match=r"another model.*--rebuild"):
        opened("old.onnx")

    Path("away").rename(people / "person_001")
    svface("enroll", "g", "--remove", "from pixels")
    assert b"from pixels" not in Path("g/gallery.safetensors").read_bytes()
    done = svface("enroll", "new.onnx", "g", "--rebuild", *PLAIN, "--json").json
    assert (done["people"], done["faces"], done["not_carried_over"]) == (4, 7, [])


@pytest.mark.parametrize("stored", ["format_1", "format_2", "format_3"])
def test_a_stored_gallery_finds_its_photos_by_their_pixels(svface, embed, tmp_path, stored):
    shutil.copytree(Path(__file__).with_name(stored), "g")
    before = Path("g/gallery.safetensors").read_bytes()
    with pytest.raises(InputError, match="none of its faces can be carried over"):
        svface("enroll", "new.onnx", "g", "--rebuild", *PLAIN)
    assert Path("g/gallery.safetensors").read_bytes() == before
    Path("found").mkdir()
    for who in range(3):
        Path(f"found/{who}.png").write_bytes(encode(picture(who), "PNG"))
    svface("enroll", "new.onnx", "found", "g", "--rebuild", *PLAIN)
    rows, names = opened().embeddings()
    assert names == ["anna", "José 王"] and opened().faces()[1].photo == str(tmp_path / "found/1.png")
    np.testing.assert_allclose(rows, embed([picture(0), picture(1)]), atol=1e-5)


def test_photos_and_records_of_a_set_are_each_embedded_as_they_were(svface, tmp_path):
    pooling_model("old.onnx", side=112), pooling_model("new.onnx", seed=1, side=112)
    portraits(tmp_path / "photos", ["anna", "ben"])
    svface("pack", people_folder(tmp_path / "crops", people=2, side=112), "packed")
    for model, gallery in ("old.onnx", "g"), ("new.onnx", "fresh"):
        for people in "photos", "packed":
            svface("enroll", model, people, gallery)
    with pytest.raises(InputError, match="need a detector"):
        svface("enroll", "new.onnx", "g", "--rebuild", "--aligned")
    svface("enroll", "new.onnx", "g", "--rebuild")
    rebuilt, fresh = (Gallery(name, Recognizer("new.onnx")) for name in ("g", "fresh"))
    assert rebuilt.faces() == fresh.faces() and len(fresh.people) == 4
    np.testing.assert_allclose(rebuilt.embeddings()[0], fresh.embeddings()[0], atol=1e-5)

    svface("enroll", "g", "--drop", "packed/person_000/1")
    shutil.rmtree("packed")
    done = svface("enroll", "old.onnx", "g", "--rebuild", "--allow-drop", "--json").json
    assert done["not_carried_over"] == ["person_000", "person_001"] and len(done["skipped"]) == 5


def test_somebody_who_is_removed_during_a_rebuild_stays_removed(svface, embed, tmp_path, monkeypatch):
    svface("enroll", "old.onnx", people_folder(tmp_path / "people", people=2), "g", *PLAIN)
    embedded = rebuild.embedded
    monkeypatch.setattr(
        rebuild, "embedded", lambda *given: opened("old.onnx").remove("person_000") or embedded(*given)
    )
    svface("enroll", "new.onnx", "g", "--rebuild", *PLAIN)
    assert {face.person for face in opened().faces()} == {"person_001"}


def test_faces_are_listed_and_dropped_and_follow_photos_that_are_enrolled_again(svface, embed, tmp_path):
    svface("enroll", "new.onnx", people_folder(tmp_path / "first", people=2, shots=2), "g", *PLAIN)
    Path("first").rename("people")
    svface("enroll", "new.onnx", "people", "g", *PLAIN)
    listed = svface("enroll", "g", "--list", "--json").json["listed"]
    assert [face["photo"] for face in listed] == list(map(str, sorted(tmp_path.glob("people/*/*"))))
    assert f"person_001\n  {listed[2]['id']}  {listed[2]['photo']}\n" in svface("enroll", "g", "--list").out

    rows = opened().embeddings()[0]
    with pytest.raises(InputError, match="none was dropped"):
        svface("enroll", "g", "--drop", listed[0]["id"], "--drop", "people/none.jpg")
    assert svface("enroll", "g", "--drop", "people/person_000/1.jpg", "--json").json["removed"] == []
    np.testing.assert_array_equal(opened().embeddings()[0], rows[[0, 2, 3]])
    assert svface("enroll", "g", "--drop", listed[0]["id"], "--json").json["removed"] == ["person_000"]
    assert b"person_000" not in Path("g/gallery.safetensors").read_bytes()
    opened().drop(Path("people/person_001/0.jpg"))
    assert [face.id for face in opened().faces()] == [listed[3]["id"]]


def test_a_folder_or_a_list_in_place_of_a_photo_is_told_what_to_give(svface, embed, tmp_path):
    with pytest.raises(InputError, match="Give its photos"):
        opened().enroll("Anna", tmp_path)
    with pytest.raises(InputError, match="call identify_each"):
        opened().identify([picture(0, 0)], threshold=0.5)


def test_the_nearest_people_are_those_of_brute_force_also_after_chdir(svface, embed, tmp_path, monkeypatch):
    monkeypatch.setattr(open_gallery, "FEW_NEIGHBOURS", 1)  # so that person 0 fills a first search
    gallery, shots = opened(), [9, 1, 4, 1, 2, 6]
    os.chdir(people_folder(tmp_path / "elsewhere"))
    faces = [[picture(who, shot) for shot in range(count)] for who, count in enumerate(shots)]
    for who, photos in enumerate(faces):
        gallery.enroll(str(who), photos)
    assert (tmp_path / "g").exists() and not Path("g").exists()

    queries = [picture(who, 50) for who in range(12)]
    scores = np.column_stack([(embed(queries) @ embed(photos).T).max(1) for photos in faces])
    for k in 1, 2, 3, 6, 100:
        for found, own in zip(gallery.search(3 * embed(queries), k), scores, strict=True):
            assert [int(each.person) for each in found] == np.argsort(-own)[:k].tolist()
            np.testing.assert_allclose([each.score for each in found], np.sort(own)[::-1][:k], atol=1e-5)
    assert [each.person for each in gallery.nearest(queries[4], 2)] == list(
        map(str, np.argsort(-scores[4])[:2])
    )
    named = gallery.identify_each(queries, threshold=0.9)
    assert [match.person for (match,) in named] == [*"012345", *[None] * 6]
    assert gallery.identify_each([], threshold=0.9) == []
    for bad in np.ones(5), np.zeros(24), np.full((2, 24), np.nan), ["text"] * 24:
        with pytest.raises(InputError, match="embeddings: "):
            gallery.search(bad)
