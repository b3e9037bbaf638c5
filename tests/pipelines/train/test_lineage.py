"""Training on from an earlier run: the centres that are kept, and what the new model says of its origin."""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.datasets import encode, picture, recordio_set
from support.training import Load, Run, configured, folder_at, run_all
from svface.pipelines.checkpoints import checkpoint
from svface.pipelines.data.class_keys import ClassKeys, name_key
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.formats.folder import FileSet
from svface.pipelines.data.formats.record_file import RecordSource
from svface.pipelines.data.formats.recordio import write_recordio
from svface.pipelines.models.files.card import card_rows
from svface.pipelines.models.files.digest import read_metadata, weights_digest
from svface.pipelines.recognize.run import open_task, train_faces
from svface.pipelines.recognize.task import FaceTask
from svface.pipelines.runtime.errors import InputError

OLD = ["7", "Ann Lee", "Bob", "Zo\u00eb", *(f"gone {n}" for n in range(30))]
NEW = ["7", "Aaron", "Ann  Lee", "Bob", "Zoe\u0308", "newcomer"]
SAMPLED = "head.sample_rate=0.2", "train.batch=6", "train.lr=0.02", "train.weight_decay=0.5"


def people(folder, names):
    for number, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for shot in range(2):
            (folder / name / f"{shot}.jpg").write_bytes(encode(picture(number, shot, side=16)))
    return folder


@dataclass
class FirstCenters:
    """The whole head before the first step."""

    config: object

    def __call__(self, job):
        task = open_task(self.config, job)
        task.begin()
        return torch.cat(job.gather(task.head.centers()))


def train_in_small_files(config, job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "MAX_FILE_BYTES", checkpoint.HEADER_BYTES + 500)
        return train_faces(config, job)


def with_any_teacher(work, job):
    """Models of so few steps give all faces nearly one embedding, and would be refused as teachers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FaceTask, "check_teacher", lambda self: None)
        return work(job)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A finished run on 5 numbered and 34 named people, and its centres. Sampling leaves rows that lag."""
    home = tmp_path_factory.mktemp("parent")
    sets = recordio_set(home / "public", people=5, side=16), people(home / "own", OLD)
    config = configured(f"[{sets[0]},{sets[1]}]", home / "run", *SAMPLED)
    _, loaded = run_all(2, partial(train_in_small_files, config), Load(config))
    return home, loaded.value["rows/weight"]


@pytest.mark.parametrize(("ranks", "dtype"), [(1, "float32"), (3, "bfloat16")])
def test_people_of_both_runs_keep_their_centres(parent, tmp_path, ranks, dtype):
    home, old = parent
    data = f"[{people(tmp_path / 'own', NEW)},{home / 'public'}]"
    keys = f"init.model={home / 'run'}", f"head.state_dtype={dtype}", "data.exclude=[Bob,set2:1]"
    variants = (), ("init.keep_centers=false",), ("init.centers=mean",)
    kept, new, mean = run_all(
        ranks, *(FirstCenters(configured(data, tmp_path / "run", *keys, *more)) for more in variants)
    )
    # 7, Aaron, Ann, Zoë, newcomer; then the labels 0, 2, 3 and 4 of the unchanged numbered set.
    ours, theirs, others = [2, 3, 5, 6, 7, 8], [6, 8, 0, 2, 3, 4], [0, 1, 4]
    assert "6 of the 9 identities keep their centres" in kept.log and "The head is new" in new.log
    for outcome in kept, mean:
        torch.testing.assert_close(outcome.value[ours], old[theirs].to(getattr(torch, dtype)))
    assert torch.equal(kept.value[others], new.value[others])
    assert (mean.value[others] != new.value[others]).any(dim=1).all()


def test_a_parent_that_lacks_something_says_so(parent, tmp_path):
    home, _ = parent
    runs = [shutil.copytree(home / "run", tmp_path / name) for name in "abcd"]
    (runs[0] / "classes.npz").write_bytes(b"PK\3\4 cut short")
    shutil.rmtree(runs[1] / "checkpoints")
    next(folder_at(runs[2], 10).glob("rows-000000000-*")).write_bytes(b"")
    starts = [*runs[:3], runs[3] / "model.safetensors", folder_at(runs[3], 10)]
    configs = [configured(home / "public", tmp_path / "run", f"init.model={start}") for start in starts]
    again = configured(f"[{home / 'public'},{home / 'own'}]", runs[0], *SAMPLED)
    unnamed, bare, damaged, file, folder, _, mended = run_all(
        1, *map(FirstCenters, configs), Run(again), FirstCenters(configs[0])
    )
    assert "has no valid classes.npz" in unnamed.log and "has no checkpoint of this model" in bare.log
    assert "init.keep_centers=false" in damaged.error(InputError)
    assert all("5 of the 5 identities keep" in each.log for each in (file, folder, mended))


def test_the_card_names_parent_teacher_and_sets_and_no_path(parent, tmp_path):
    home, _ = parent
    own, first = people(tmp_path / "own", NEW), home / "run"
    keys = f"init.model={first}", f"distill.teacher={first / 'model.onnx'}", "data.exclude=Bob"
    config = configured(f"[{own},{home / 'public'}]", tmp_path / "run", *keys)
    resumed = configured(f"[{own},{home / 'public'}]", tmp_path / "run", *keys[1:])
    runs = Run(config, stop_at=2), partial(train_faces, resumed)
    onnx = run_all(1, *(partial(with_any_teacher, each) for each in runs))[1].value.onnx

    text, digest = read_metadata(onnx)["provenance"], weights_digest(first / "model.safetensors")
    stated, sets = json.loads(text), [open_dataset([path]).sources[0] for path in (own, home / "public")]
    assert stated["parent"] == stated["teacher"] == digest
    assert stated["weights"] == weights_digest(config.out / "model.safetensors") != digest
    assert [tuple(each.values()) for each in stated["sets"]] == [
        (sets[0].index.digest.tobytes().hex(), 10, 5),
        (sets[1].index.digest.tobytes().hex(), 15, 5),
    ]
    card = card_rows(8, 16, "", text, None)
    assert card["Parent"] == card["Teacher"] == f"digest {digest[:16]}"
    assert card["Training set 2"].endswith("15 images of 5 identities")
    assert not any(str(secret).encode() in onnx.read_bytes() for secret in (tmp_path.parent, "newcomer"))
    classes = ClassKeys.read(config.out / "classes.npz")
    assert [classes.has_name(name) for name in ("Ann Lee", "Bob", "7")] == [True, False, False]


def test_forget_names_a_run_by_its_classes_though_its_sets_are_not_given(parent, svface):
    run = parent[0] / "run"
    for name, is_known in ("Ann Lee", True), ("Aaron", False):
        assert ("its models were trained on them" in str(svface("forget", name, run))) == is_known


def test_forget_follows_parents_teachers_and_exports(parent, tmp_path, svface):
    first, public = parent[0] / "run", parent[0] / "public"
    starts = {
        "child": f"init.model={first}",
        "student": f"distill.teacher={tmp_path / 'child/model.onnx'}",
        "unrelated": "seed=3",
    }
    configs = (configured(public, tmp_path / name, key, "train.steps=2") for name, key in starts.items())
    run_all(1, *(partial(with_any_teacher, partial(train_faces, config)) for config in configs))
    shutil.copy(first / "model.onnx", tmp_path / "shipped.onnx")
    notes = svface("forget", "Ann Lee", *starts, "shipped.onnx", first, "--json").json["cannot_erase"]
    assert {note.partition(",")[0] for note in notes} >= {
        f"child: was trained on from {first}",
        "student: was distilled from child",
        f"shipped.onnx: was exported from {first}",
        "unrelated: a run. If its sets",
    }


def test_numbered_sets_get_their_keys_without_a_string_for_each_identity(tmp_path, monkeypatch):
    files = [encode(picture(number, side=16)) for number in range(3)]
    for name, names in ("numbers", ["7", "08", "9"]), ("mixed", ["7", "7~2", "Bob"]):
        write_recordio(tmp_path / name, enumerate(files), names)
    assert ClassKeys.of(open_dataset([tmp_path / "mixed"])).names.tolist() == [0, 0, name_key("Bob")]
    for kind in RecordSource, FileSet:
        monkeypatch.setattr(kind, "names", None)
    keys = ClassKeys.of(open_dataset([tmp_path / "numbers", people(tmp_path / "folders", ["7", "12"])]))
    assert keys.names.tolist() == [0] * 5 and keys.classes_in(keys).tolist() == [0, 1, 2, 3, 4]


NAMES = st.lists(st.sampled_from(["a", "b", "c", "d", "1", "2", ""]), max_size=8)


@settings(derandomize=True, deadline=None)
@given(NAMES, NAMES)
def test_only_a_name_that_each_side_has_once_is_matched(ours, theirs):
    def keys(names, digest):
        hashed = np.array(list(map(name_key, names)), np.uint64)
        return ClassKeys("", hashed, np.arange(digest, digest + len(names), dtype=np.uint64))

    expected = [
        theirs.index(name) if name.isalpha() and ours.count(name) == theirs.count(name) == 1 else -1
        for name in ours
    ]
    assert keys(ours, 100).classes_in(keys(theirs, 200)).tolist() == expected


def test_stored_classes_of_format_1_still_match(tmp_path):
    """The file was written for the folders `NEW`. Never write it again."""
    stored = ClassKeys.read(Path(__file__).parent / "classes_format_1.npz")
    now = ClassKeys.of(open_dataset([people(tmp_path, OLD[:4])]))
    assert now.classes_in(stored).tolist() == [-1, 2, 3, 4]
