"""A whole face run, and the checks before it."""

import shutil
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from partial_fc.torch_kernels import TorchKernels
from support.datasets import encode, picture, recordio_set, write_records
from support.images import verify_model
from support.models import load_model, pairs_bin
from support.training import Run, checkpoints, configured, folder_at, metrics, run_all, tensors
from svface.pipelines.data.formats.interface import Absent
from svface.pipelines.recognize.config import FaceConfig
from svface.pipelines.recognize.run import open_task, train_faces
from svface.pipelines.runtime.config import load_config
from svface.pipelines.runtime.errors import InputError, SvfaceError


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    return recordio_set(tmp_path_factory.mktemp("faces"), people=8, shots=3, side=16)


def test_the_run_folder_holds_the_whole_run(faces, tmp_path):
    pairs_bin(tmp_path / "dev.bin", pairs=60)
    watched = f"data.val={tmp_path / 'dev.bin'}", "log.validate_every=4", "log.every=3"
    config = configured(faces, run := tmp_path / "run", "model.name=small", "train.zero=2", *watched)
    run_all(2, Run(config, stop_at=7))
    shutil.rmtree(folder_at(run, 7))  # as if it had been killed before that save
    (run / ".model.0123abcd.partial.onnx").touch()
    first, again = run_all(2, *[partial(train_faces, config)] * 2)

    assert (
        first.results == again.results == [first.value] * 2 and "finished its 10 steps already" in again.log
    )
    assert {path.name for path in run.iterdir()} - {".lock"} == {
        "config.yaml", "metrics.jsonl", "classes.npz", "checkpoints", "tensorboard",
        "model.safetensors", "model.onnx", "best", "report.html", "scores",
    }  # fmt: skip
    assert load_config(FaceConfig, run / "config.yaml") == config
    assert yaml.safe_load((run / "config.yaml").read_text())["head"]["sample_rate"] == 1

    lines = metrics(run)
    assert [(line["step"], "val" in line) for line in lines] == [
        (3, 0),
        (4, 1),
        (6, 0),
        (8, 1),
        (9, 0),
        (10, 1),
    ]
    assert (lines[-1]["samples"], lines[-1]["epoch"], lines[-1]["loss"]) == (120, 5, first.value.loss)
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [point.value for point in curve] == pytest.approx([line["loss"] for line in lines])

    for name, value in load_model(run)[0].state_dict().items():
        assert torch.equal(value, tensors(run, checkpoints(run)[-1])[f"backbone/{name}"])
    assert first.value.val == {"dev": verify_model(first.value.onnx, tmp_path / "dev.bin").accuracy}
    best = max(line["val"]["dev"] for line in lines if "val" in line)
    for model in first.value.best, first.value.best_onnx, run / "best":
        assert verify_model(model, tmp_path / "dev.bin").accuracy == best


@pytest.mark.parametrize("loader", ["dali", "torch"])
def test_fewer_images_than_a_batch_in_other_sizes_and_kinds(tmp_path, loader):
    kinds = encode(picture(0, side=40)[:, :30]), encode(picture(1)[..., 0]), encode(picture(2), "PNG")
    faces = write_records(tmp_path / "faces", list(enumerate(kinds)))
    (outcome,) = run_all(1, Run(configured(faces, tmp_path / "run", f"data.loader={loader}")))
    assert "The first crop is 30x40. Crops are resized to model.side, 16x16" in outcome.log
    assert (outcome.value.step, outcome.value.broken, outcome.value.skipped) == (10, 0, 0)
    assert metrics(tmp_path / "run")[-1]["accuracy"] == 1


@dataclass
class OwnData:
    """The same path leads each rank to its own data."""

    configs: list

    def __call__(self, job):
        return train_faces(self.configs[job.rank], job)


def test_bad_input_is_refused_on_all_ranks_before_the_folder_is_made(faces, tmp_path):
    out, alone = tmp_path / "run", recordio_set(tmp_path / "alone", people=1)
    refusals = {
        "seed: is 7 on rank 0 and 8 on rank 1": [configured(faces, out), configured(faces, out, "seed=8")],
        "has one identity": [configured(alone, out)] * 2,
        "BatchNorm needs two": [configured(faces, out, "model.name=small", "train.batch=2")] * 2,
        "loss.m: ": [configured(faces, out, "loss.margin=sphere")] * 2,
        "none.bin": [configured(faces, out, f"data.val={tmp_path / 'none.bin'}")] * 2,
        "rank 1 finds other images": [configured(faces, out), configured(alone, out)],
        "nowhere: does not exist": [configured(faces, out), configured(tmp_path / "nowhere", out)],
    }
    for message, outcome in zip(refusals, run_all(2, *map(OwnData, refusals.values())), strict=True):
        assert message in outcome.error(Absent if "nowhere" in message else InputError)
    assert not out.exists()


def check_device(config, faulty, job):
    task = open_task(config, job)
    with pytest.MonkeyPatch.context() as patch:
        if faulty and job.rank == 1:
            patch.setattr(TorchKernels, "sgd", lambda *_: None)
        task.check_device()
    return "valid"


def test_a_faulty_kernel_on_one_rank_stops_all_with_its_remedy(faces, tmp_path):
    auto, plain = (configured(faces, tmp_path, f"head.kernels={name}") for name in ("auto", "torch"))
    cases = [(auto, False), (auto, True), (plain, True)]
    valid, first, second = run_all(2, *(partial(check_device, *case) for case in cases))
    assert valid.results == ["valid"] * 2
    assert "on rank 1" in first.error(SvfaceError) and "Set head.kernels=torch" in first.error(SvfaceError)
    assert "Check the GPU and its driver" in second.error(SvfaceError)
