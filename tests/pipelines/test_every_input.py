"""The contract of `open_images`: every kind of input gives every command the same images and people."""

import json
import unicodedata

import numpy as np
import pytest

from support.cleaning import face, pooling_model, write_files
from support.photos import TEMPLATE
from support.shards import write_shards
from svface import InputError
from svface.pipelines.data.open_images import open_images
from svface.pipelines.inference.gallery.store import read_gallery
from svface.pipelines.recognize.config import FaceConfig
from svface.pipelines.recognize.training_data import open_training_data
from svface.pipelines.runtime.config import load_config

ZOE_APART = unicodedata.normalize("NFD", "Zoë")
SPELLINGS = {
    "Ann Lee": ["Ann Lee", "Ann  Lee"],
    "Zoë": ["Zoë", ZOE_APART],
    "anna": ["anna", "anna "],
    "Bo": ["Bo"] * 2,
}
# Each image's path, with its person as that is spelled and as it is meant.
IMAGES = {
    f"{spelled}/{shot}.jpg": (spelled, meant, face(number, shot))
    for number, (meant, spellings) in enumerate(SPELLINGS.items())
    for shot, spelled in enumerate(spellings)
}
PEOPLE = {file: meant for _, meant, file in IMAGES.values()}
LITTER = (
    "Bo/@eaDir/0.jpg/SYNOPHOTO_THUMB_S.jpg",
    "#recycle/Cy/0.jpg",
    "$RECYCLE.BIN/S-1/0.jpg",
    "set/contact-sheet.jpg",
)
NOBODYS = " /0.jpg", "loose.jpg"
PLAIN = "--aligned", "--no-flip"


def folder(root):
    files = {path: file for path, (_, _, file) in IMAGES.items()}
    write_files(
        root / "crops", files | dict.fromkeys([*LITTER, *NOBODYS], face(9, 0)) | {"set/aligned.json": b"{}"}
    )
    return [root / "crops"]


def listed(root, name, rows):
    (root / name).write_text("\n".join(rows), encoding="utf-8")
    return [root / name, "--images", *folder(root)]


def bare_list(root):
    return listed(root, "bare.txt", [*IMAGES, "loose.jpg"])


def table(root):
    """With a title, a comment, a repeated row, a wrong ending, and a row of nobody."""
    rows = [f'"{path}";{spelled.replace(" ", chr(0xA0))}' for path, (spelled, _, _) in IMAGES.items()]
    rows[-1] = rows[-1].replace(".jpg", ".png")
    return listed(root, "table.csv", ["path;person", "# by hand", *rows, rows[0], "loose.jpg;-1"])


def person_then_path(root):
    return listed(
        root,
        "spaces.txt",
        [
            f'"{spelled}" "{path}"' if " " in path else f"{spelled} {path}"
            for path, (spelled, _, _) in reversed(IMAGES.items())
        ],
    )


def megaface_json(root):
    people = [spelled for spelled, _, _ in IMAGES.values()]
    return listed(root, "list.json", [json.dumps({"path": list(IMAGES), "id": people})])


def tars(root):
    return [write_shards(root / "tars", [(spelled, file) for spelled, _, file in IMAGES.values()])]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return pooling_model(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(
    params=[folder, bare_list, table, person_then_path, megaface_json, tars, "packed", "a list of records"]
)
def given(request, svface, tmp_path):
    """The words that name the input."""
    if callable(request.param):
        return request.param(tmp_path)
    svface("pack", *folder(tmp_path), packed := tmp_path / "packed")
    if request.param == "packed":
        return [packed]
    images = open_images(packed, people=True)
    rows = [f"{images.name(at)}.jpg\t{images.person(at)}" for at in range(len(images))]
    return [listed(tmp_path, "records.txt", rows)[0], "--images", packed]


def people_in(path):
    """The person of each of a set's files."""
    images = open_images(path, people=True)
    return {images.read(at): images.people[images.labels[at]] for at in range(len(images))}


@pytest.mark.quick
def test_the_commands_that_need_people_find_the_same(svface, model, given, tmp_path):
    counts = len(PEOPLE), len(SPELLINGS)
    found = svface("inspect", *given, "--json").json
    assert (found["images"], found["identities"]) == counts
    found = svface("eval", "verify", model, *given, *PLAIN, "--json").json
    assert (found["images"], found["people"], found["genuine_pairs"]) == (*counts, len(SPELLINGS))

    svface("enroll", model, given[0], "gallery", *given[1:], *PLAIN)
    gallery = read_gallery(tmp_path / "gallery")
    assert sorted(gallery.names[person] for person in gallery.people) == sorted(PEOPLE.values())
    svface("clean", model, given[0], "cleaned", *given[1:], "--no-flip")
    assert people_in(tmp_path / "cleaned") == PEOPLE
    if given[0].name != "packed":
        svface("pack", given[0], "repacked", *given[1:])
        assert people_in(tmp_path / "repacked") == PEOPLE


def test_align_and_train_find_the_same(svface, given, tmp_path):
    keys = [f"data.train={given[0]}", *(f"data.images={root}" for root in given[2:]), "out=run"]
    if given[0].name == "records.txt":
        with pytest.raises(InputError, match="Run `svface pack`"):
            open_training_data(load_config(FaceConfig, "smoke", keys))
        return
    dataset = open_training_data(load_config(FaceConfig, "smoke", keys))
    classes = {record.read(): record.label for record in dataset}
    assert len(dataset) == len(PEOPLE) and classes.keys() == PEOPLE.keys()
    assert (
        dataset.num_classes
        == len(SPELLINGS)
        == len({(PEOPLE[file], label) for file, label in classes.items()})
    )

    # The patterns are no faces, so the landmarks are given. No list of them names records.
    if given[0].name not in ("packed", "tars"):
        points = "\t".join(map(str, TEMPLATE.ravel()))
        (tmp_path / "points.txt").write_text(
            "".join(f'"{path}"\t{points}\n' for path in IMAGES), encoding="utf-8"
        )
        svface("align", given[0], "aligned", *given[1:], "--landmarks", "points.txt")
        assert sorted(people_in(tmp_path / "aligned").values()) == sorted(PEOPLE.values())


def test_the_commands_that_need_no_people_see_the_same_images(svface, model, given, tmp_path):
    svface("embed", model, given[0], "out.npz", *given[1:], *PLAIN)
    paths = np.load(tmp_path / "out.npz")["paths"].tolist()
    nobodys = {"crops": len(NOBODYS), "bare.txt": 1, "table.csv": 1}.get(given[0].name, 0)
    assert len(paths) == len(set(paths)) == len(IMAGES) + nobodys
    assert [line["path"] for line in svface("detect", *given, "--json").lines] == paths

    svface("enroll", model, given[0], "gallery", *given[1:], *PLAIN)
    lines = svface("identify", model, "gallery", *given, *PLAIN, "--threshold", 0.99, "--json").lines
    assert [line["path"] for line in lines] == paths
    assert sorted(filter(None, (line["faces"][0]["person"] for line in lines))) == sorted(PEOPLE.values())


@pytest.mark.parametrize(
    "command",
    [
        "inspect DATA",
        "pack DATA out",
        "align DATA out",
        "clean MODEL DATA out",
        "enroll MODEL DATA out",
        "eval verify MODEL DATA",
    ],
)
def test_every_command_refuses_a_folder_one_level_too_high(svface, model, tmp_path, command):
    files = {
        f"{split}/{split}{who}/{shot}.jpg": face(who, shot)
        for split in ("train", "val")
        for who in range(2)
        for shot in range(2)
    }
    write_files(tmp_path / "DATA", files)
    with pytest.raises(InputError, match=r"DATA/train instead.*--person-depth 2"):
        svface(*(model if word == "MODEL" else word for word in command.split()))
    assert not (tmp_path / "out").exists()
