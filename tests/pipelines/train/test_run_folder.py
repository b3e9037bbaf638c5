"""Who may use a run folder, and what may change when a run resumes."""

import os
import shutil
import subprocess
import sys
import threading
from functools import partial

import pytest
from filelock import FileLock

from support.datasets import face_records, write_records
from support.models import THRESHOLDS
from support.training import Run, assert_identical, checkpoints, configured, losses, metrics, run_all
from svface.pipelines.models.files.thresholds import read_thresholds, store_thresholds
from svface.pipelines.recognize.preflight import check_run
from svface.pipelines.recognize.run import train_faces
from svface.pipelines.runtime import lock
from svface.pipelines.runtime.errors import InputError
from svface.pipelines.runtime.job import Job
from svface.pipelines.train import run_folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def begun(faces, tmp_path_factory):
    run_all(1, Run(configured(faces, out := tmp_path_factory.mktemp("run")), stop_at=4))
    return out


def test_a_changed_config_or_data_set_is_refused_by_name_and_changes_nothing(faces, begun, tmp_path):
    records = face_records(people=41, shots=2, side=16)
    swapped = [({0: 1, 1: 0}.get(label, label), file) for label, file in records]
    other_image = [(0, records[1][1]), *records[1:]]
    refusals = [
        (faces, ["train.lr=0.5"], "train.lr was 0.002 and is now 0.5"),
        (faces, ["loss.t=1.1", "data.augment.flip=0"], "'checkpoint.allow=[data.augment.flip,loss.t]'"),
        (faces, ["train.steps=20"], "train.steps was 10 and is now 20"),  # the schedule would change
        (faces, ["model.dim=4", "checkpoint.allow=model.dim"], "model.dim was 8 and is now 4"),
        (faces, ["seed=1", "checkpoint.allow=seed"], "seed was 7"),
        (faces, ["train.steps=3", "checkpoint.allow=train.steps"], "is at step 4, past the 3"),
        (faces, ["data.exclude=3"], "other data"),
        (faces, ["train.batch=13"], "13 samples do not split evenly over 2 ranks"),
        (write_records(tmp_path / "swapped", swapped), [], "other data"),
        (write_records(tmp_path / "other", other_image), [], "other data"),
        (write_records(tmp_path / "fewer", records[:-2]), [], "other data"),
    ]
    before = contents(begun)
    outcomes = run_all(2, *(Run(configured(data, begun, *overrides)) for data, overrides, _ in refusals))
    for (_, _, message), outcome in zip(refusals, outcomes, strict=True):
        assert message in outcome.error(InputError)
    assert contents(begun) == before


def test_harmless_and_allowed_changes_resume(faces, pairs, begun, tmp_path):
    changes = {
        "same": [],
        "moved": [f"data.train={shutil.copytree(faces, tmp_path / 'copy')}", "checkpoint.every=3"],
        "staged": [f"data.stage={tmp_path / 'local'}", "data.threads=2", "head.workspace_mb=100"],
        "watched": [f"data.val={pairs}", "log.every=5", "train.epochs=3"],
        "slower": ["train.lr=0.001", "train.momentum=0", "checkpoint.allow=[train.lr,train.momentum]"],
    }
    works = [
        Run(configured(faces, shutil.copytree(begun, tmp_path / name), *overrides))
        for name, overrides in changes.items()
    ]
    assert all("from step 4" in outcome.log and outcome.value for outcome in run_all(1, *works))
    assert_identical(tmp_path / "moved", tmp_path / "same")
    assert_identical(tmp_path / "staged", tmp_path / "same")
    assert [line["step"] for line in metrics(tmp_path / "watched")] == [1, 2, 3, 4, 5, 10]
    assert metrics(tmp_path / "slower")[-1]["lr"] == metrics(tmp_path / "same")[-1]["lr"] / 2


def test_a_run_whose_schedule_has_no_end_can_be_lengthened(faces, tmp_path):
    lengths = [("long", 6), ("lengthened", 3), ("lengthened", 6)]
    constant = "train.schedule=constant", "train.warmup=2"
    run_all(
        1,
        *(
            Run(configured(faces, tmp_path / name, *constant, f"train.steps={steps}"))
            for name, steps in lengths
        ),
    )
    assert_identical(tmp_path / "lengthened", tmp_path / "long")


def test_a_half_written_line_of_metrics_is_dropped(faces, begun, tmp_path):
    config = configured(faces, shutil.copytree(begun, tmp_path / "run"))
    with (config.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": 1.0}\n{"step": 6, "lo')
    run_all(1, Run(config))
    assert [line["step"] for line in metrics(config.out)] == list(range(1, 11)) and 1.0 not in losses(
        config.out
    )


class SecondJob(Run):
    def __call__(self, job):
        return train_faces(self.config, job)


def test_a_second_job_is_refused_until_the_first_is_dead(faces, begun, tmp_path):
    config = configured(faces, shutil.copytree(begun, tmp_path / "run"))
    first_job = (
        "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", first_job, config.out / ".lock"], **pipes) as first:
        first.stdout.readline()
        (refused,) = run_all(2, SecondJob(config))
        first.kill()
    assert "another job is training there" in refused.error(InputError) and not refused.log
    assert checkpoints(config.out) == [4]
    assert run_all(2, Run(config))[0].value.step == 10


def claim_own_folder(folder, job):
    lock.SECONDS_TO_APPEAR = 1
    with run_folder.claim(folder / str(job.rank), job):
        pass


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    (outcome,) = run_all(2, partial(claim_own_folder, tmp_path))
    assert "is not the same folder for rank 1" in outcome.error(InputError)


def test_the_lock_of_another_node_is_waited_for_and_then_named(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SECONDS_FOR_A_PROCESS", 0)
    monkeypatch.setattr(lock, "SECONDS_FOR_A_NODE", 1)
    (tmp_path / ".owner").write_text("process 7 on gpu03\n")
    dead_node = FileLock(tmp_path / ".lock", thread_local=False)
    dead_node.acquire()
    with pytest.raises(InputError, match=r"process 7 on gpu03.*delete"), run_folder.claim(tmp_path, Job()):
        pass
    monkeypatch.setattr(lock, "SECONDS_FOR_A_NODE", 120)
    threading.Timer(0.3, dead_node.release).start()
    with run_folder.claim(tmp_path, Job()):
        assert f"process {os.getpid()} " in (tmp_path / ".owner").read_text()


def test_a_run_is_checked_against_its_folder_before_it_is_queued(faces, begun):
    check_run(configured(faces, begun), 3)
    with pytest.raises(InputError, match=r"train\.lr was 0\.002 and is now 0\.3"):
        check_run(configured(faces, begun, "train.lr=0.3"), 3)


def test_files_that_no_checkpoint_could_bring_back_are_never_overwritten(faces, begun, tmp_path):
    foreign, pruned = tmp_path / "foreign", shutil.copytree(begun, tmp_path / "pruned")
    foreign.mkdir()
    (foreign / "config.yaml").write_text("mine: 1")
    shutil.rmtree(pruned / "checkpoints")
    (pruned / "model.safetensors").write_text("days of work")
    before = contents(tmp_path)
    first, second = run_all(1, Run(configured(faces, foreign)), Run(configured(faces, pruned)))
    assert "is not a run folder" in first.error(InputError)
    assert "model.safetensors and no checkpoint" in second.error(InputError)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["scores/lfw.scores.json", "tracking.json", "model.onnx.data"])
def test_a_first_run_leaves_a_users_files_alone(faces, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"is not a run folder.*{name}"):
        train_faces(configured(faces, tmp_path))
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_finished_run_loses_no_result_when_it_is_run_again_or_extended(faces, pairs, tmp_path):
    def train(steps):
        train_faces(
            configured(
                faces, tmp_path, f"data.val={pairs}", "train.schedule=constant", f"train.steps={steps}"
            )
        )

    train(2)
    store_thresholds(tmp_path / "model.onnx", THRESHOLDS)
    train(2)
    assert read_thresholds(tmp_path / "model.onnx") == THRESHOLDS and not (tmp_path / "earlier").exists()

    results = [*tmp_path.glob("model.*"), *tmp_path.glob("scores/*"), tmp_path / "report.html"]
    before = {path.relative_to(tmp_path): path.read_bytes() for path in results}
    (tmp_path / "scores").chmod(0o700)
    (tmp_path / "model.onnx").chmod(0o600)
    train(3)
    for closed in "earlier/step-000000002/scores", "model.onnx":
        assert not (tmp_path / closed).stat().st_mode & 0o077
    assert len(before) == 4 and read_thresholds(tmp_path / "model.onnx") is None
    assert {name: (tmp_path / "earlier/step-000000002" / name).read_bytes() for name in before} == before

    (tmp_path / "model.onnx").write_text("a file that the user put there")
    train(3)
    assert (tmp_path / "earlier/replaced/model.onnx").read_text() == "a file that the user put there"
    assert read_thresholds(tmp_path / "earlier/step-000000002/model.onnx") == THRESHOLDS

    own = (model := tmp_path / "model.safetensors").read_bytes()
    (theirs := tmp_path / "theirs.safetensors").write_bytes(other := before[model.relative_to(tmp_path)])
    theirs.chmod(0o600)
    model.unlink()
    model.symlink_to(theirs.name)
    train(3)
    assert theirs.read_bytes() == (tmp_path / "earlier/replaced/model.safetensors").read_bytes() == other
    assert len(model.read_bytes()) == len(own) and model.read_bytes() != other
    assert not model.is_symlink() and model.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "overrides",
    [
        "train.epochs=1e308 train.steps=null",
        f"train.steps={10**400}",
        "train.warmup=1e308",
        "train.lr=1e308",
        "train.weight_decay=1e308",
        "train.gamma=1e300 train.schedule=step train.milestones=[1,2]",
        "train.batch=1048576",
    ],
    ids=lambda overrides: overrides[:20],
)
def test_an_extreme_config_is_refused_by_name(faces, tmp_path, overrides):
    with pytest.raises(InputError, match=overrides.partition("=")[0]):
        train_faces(configured(faces, tmp_path / "run", *overrides.split()))
    assert not list(tmp_path.iterdir())


def test_nothing_is_copied_for_a_finished_run_or_another_config(faces, tmp_path, monkeypatch):
    copied = []
    monkeypatch.setattr("svface.pipelines.recognize.run.stage_automatically", lambda *_: copied.append(1))
    keys = "data.stage=auto", "train.steps=null", "train.epochs=1.5"
    for _ in range(2):
        train_faces(configured(faces, tmp_path, *keys))
    with pytest.raises(InputError, match="another config"):
        train_faces(configured(faces, tmp_path, *keys, "train.lr=0.123"))
    assert copied == [1]
