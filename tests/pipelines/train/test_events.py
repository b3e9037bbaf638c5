"""The callback, and the trackers of log.to with their real offline and local stores."""

import json
import struct
import time
from dataclasses import dataclass, field
from unittest import mock

import pytest

from support.processes import free_port, run
from support.training import BASE, Run, assert_identical, checkpoints, configured, losses, metrics, run_all
from svface import InputError, Stopped
from svface.pipelines.recognize.run import train_faces
from svface.pipelines.runtime.errors import FailedElsewhere, SvfaceError
from svface.pipelines.train import trackers

EVERY = "log.every=4", "log.validate_every=6", "checkpoint.every=3", "checkpoint.keep=1"


@dataclass
class Watched:
    config: object
    error: Exception | None = None
    seen: list = field(default_factory=list)

    def __call__(self, job):
        try:
            train_faces(self.config, job, callback=self.watch)
        except KeyError as error:
            raise SvfaceError(f"the callback's own {error}") from None
        return self.seen

    def watch(self, event):
        assert event.kind != "save" or (event.checkpoint / "manifest.json").exists()
        self.seen.append(event)
        if self.error and (event.kind, event.step) == ("step", 4):
            raise self.error


def test_rank_0_hears_all_and_a_callback_can_stop_the_run(faces, pairs, tmp_path):
    def config(name):
        return configured(faces, tmp_path / name, f"data.val={pairs}", *EVERY)

    watched, stopped, failed = run_all(
        2, Watched(config("whole")), Watched(config("cut"), Stopped()), Watched(config("failed"), KeyError(1))
    )
    events, others = watched.results
    steps = {kind: [e.step for e in events if e.kind == kind] for kind in ("step", "validation", "save")}
    assert steps == {"step": [4, 6, 8, 10], "validation": [6, 10], "save": [3, 6, 9, 10]} and not others
    lines = metrics(tmp_path / "whole")
    assert [e.metrics["loss"] for e in events if e.kind == "step"] == [line["loss"] for line in lines]
    assert [e.metrics for e in events if e.kind == "validation"] == [x["val"] for x in lines if "val" in x]

    assert "saved at step 4" in stopped.error(Stopped)
    assert "callback's own" in str(failed.results[0]) and isinstance(failed.results[1], FailedElsewhere)
    assert checkpoints(tmp_path / "failed") == [4]
    run_all(2, Watched(config("cut")))
    assert_identical(tmp_path / "whole", tmp_path / "cut")


def wandb_history(path):
    """The rows in an offline run's file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while (at := at if -at % 32768 >= 7 else at + -at % 32768) < len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            items, pieces = Record.FromString(pieces).history.item, b""
            yield {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_is_one_run_in_both_trackers(faces, pairs, tmp_path):
    from mlflow import MlflowClient

    store = f"sqlite:///{tmp_path}/mlflow.db"
    variables = {"MLFLOW_TRACKING_URI": store, "WANDB_MODE": "offline", "WANDB_DATA_DIR": tmp_path}
    keys = [
        f"data.train={faces}",
        f"data.val={pairs}",
        "out=first",
        "log.to=[wandb,MLflow]",
        "log.project=faces",
    ]
    for steps, nproc in (3, 1), (5, 2):
        words = [*keys, f"train.steps={steps}", "train.schedule=constant", "--nproc", nproc, "--json"]
        done = run(["svface", "train", BASE, *words], tmp_path, **variables)
        assert done.returncode == 0 and "log.to" not in done.stderr, done.stderr
    expected, accuracy = list(enumerate(losses(tmp_path / "first"), 1)), json.loads(done.stdout)["val"]["dev"]

    client = MlflowClient(store)
    (found,) = client.search_runs([client.get_experiment_by_name("faces").experiment_id])
    assert sorted((m.step, m.value) for m in client.get_metric_history(found.info.run_id, "loss")) == expected
    assert (found.info.run_name, found.info.status, found.data.params["train.batch"]) == (
        "first",
        "FINISHED",
        "12",
    )
    assert (found.data.metrics["val/dev"], found.data.metrics["checkpoint"]) == (accuracy, 5)

    files = sorted(tmp_path.glob("first/wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    rows = [row for file in files for row in wandb_history(file)]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == expected
    assert [row["val/dev"] for row in rows if "val/dev" in row][-1] == accuracy


def test_a_tracker_that_is_down_refuses_a_new_run_and_not_a_resumed_one(faces, tmp_path, monkeypatch):
    down = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0}
    train = ["svface", "train", BASE, f"data.train={faces}", "out=run", "train.schedule=constant"]
    refused = run([*train, "log.to=mlflow"], tmp_path, **down)
    assert refused.returncode == 2 and "log.to: mlflow cannot be started" in refused.stderr
    run_all(1, Watched(configured(faces, tmp_path / "run", "train.schedule=constant"), Stopped()))
    resumed = run([*train, "log.to=mlflow"], tmp_path, **down)
    assert resumed.returncode == 0 and "resumes without it" in resumed.stderr

    monkeypatch.setattr(trackers, "is_installed", lambda name: False)
    with pytest.raises(InputError, match="pip install wandb"):
        trackers.require_trackers(configured(faces, tmp_path, "log.to=wandb"))


class SlowToFinish(Run):
    """Returns whether rank 0's tracker had finished when this rank left the run."""

    def __call__(self, job):
        finished = self.config.out / "finished"
        slow = mock.Mock(run_id="id", finish=lambda error: time.sleep(1) or finished.touch())
        with mock.patch.dict(trackers.TRACKERS, mlflow=lambda *_: slow), pytest.raises(Stopped):
            super().__call__(job)
        return finished.exists()


def test_at_a_stop_no_rank_leaves_before_the_trackers_have_finished(faces, tmp_path):
    (outcome,) = run_all(2, SlowToFinish(configured(faces, tmp_path, "log.to=mlflow"), stop_at=2))
    assert outcome.results == [True, True]


@pytest.mark.quick
def test_a_tracker_that_fails_in_the_run_gives_one_warning(caplog):
    class Failing:
        def log(self, step, values):
            raise ConnectionError("gone")

        def finish(self, error):
            raise ConnectionError("gone")

    with trackers._in_background("mlflow", Failing()) as send:
        for step in 3, 4:
            send(trackers.Event("step", step, {"loss": 1.0}))
    assert caplog.text.count("mlflow is missing the metrics") == 1 and "step 3" in caplog.text
