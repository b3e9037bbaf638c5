"""Runs that start from a trained backbone, or resume from arcface_torch's checkpoints."""

import itertools
import json
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import partial_fc
from partial_fc import reference
from support.datasets import face_records, people_folder, write_records
from support.models import settled_model
from support.training import CPU, Run, assert_identical, configured, losses, run_all, tensors
from svface.pipelines.checkpoints.checkpoint import Progress
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.loading.loader import batches
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.inference.opening import open_embedder
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.files.weights import read_model, save_model
from svface.pipelines.recognize.run import open_task
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.job import Job
from svface.pipelines.train.parent import require_same_parent
from svface.pipelines.train.run_folder import HEADER


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    save_model(
        *settled_model("small", dim=8, side=16), path := tmp_path_factory.mktemp("m") / "m.safetensors"
    )
    return path


def part(state, name):
    return {key.removeprefix(name): value for key, value in state.items() if key.startswith(name)}


@pytest.mark.parametrize("zero", [0, 2])
def test_a_frozen_backbone_stays_until_its_time_and_resumes_exactly(faces, trained, tmp_path, zero):
    options = "model.name=small", f"init.model={trained}", "init.freeze=4", "init.centers=mean"
    options += f"train.zero={zero}", "train.accumulate=2", "checkpoint.every=1", "checkpoint.keep=10"
    whole, cut = (configured(faces, tmp_path / name, *options) for name in ("whole", "cut"))
    first, stopped, _ = run_all(2, Run(whole), Run(cut, stop_at=2), Run(cut))
    assert "The head is new" in first.log and stopped.error(Stopped)
    assert_identical(whole.out, cut.out)
    start = settled_model("small", dim=8, side=16)[0].state_dict()
    states = {step: tensors(whole.out, step) for step in (1, 4, 5)}
    torch.testing.assert_close(part(states[4], "backbone/"), dict(start), rtol=0, atol=0)
    assert not torch.equal(states[1]["rows/weight"], states[4]["rows/weight"])
    assert not torch.equal(states[5]["backbone/0.weight"], start["0.weight"])


@pytest.mark.parametrize(
    ("state_dtype", "tolerance"), [("float32", {}), ("bfloat16", {"rtol": 0.02, "atol": 2e-4})]
)
def test_centres_start_at_their_images_mean(trained, tmp_path, state_dtype, tolerance):
    records = face_records(5, 20, side=16)
    write_records(tmp_path / "set", [(0, b"not an image"), *records[::-1]])
    config = configured(
        tmp_path / "set",
        tmp_path,
        "model.name=small",
        f"init.model={trained}",
        "init.centers=mean",
        f"head.state_dtype={state_dtype}",
    )
    task = open_task(config, Job(device=CPU))
    lengths = task.head.centers().norm(dim=1)
    task.begin()
    rows = open_embedder(trained, CPU)([decode_image(file) for _, file in records], flip=False).reshape(
        5, 20, 8
    )
    means = F.normalize(torch.from_numpy(rows[:, -16:].mean(axis=1)))
    torch.testing.assert_close(task.head.centers()[1:].float(), (means * lengths[:, None])[1:], **tolerance)


def test_another_network_is_refused_with_the_keys_to_set(faces, trained, tmp_path):
    (outcome,) = run_all(2, Run(configured(faces, tmp_path, f"init.model={trained}", "model.dim=12")))
    assert "Set model.name=small model.dim=8." in outcome.error(InputError)


def their_run(config, folder, ranks):
    """One epoch of 3 steps by the textbook, saved as train_v2.py does; then the next two losses."""
    torch.manual_seed(1)
    dataset, network = open_dataset(config.data.train), build_backbone(config.model)
    centers = torch.nn.Parameter(0.01 * torch.randn(8, config.model.dim))
    groups, curve = [{"params": network.parameters()}, {"params": [centers]}], []
    if config.train.optimizer == "adamw":
        optimizer = torch.optim.AdamW(groups, config.train.lr, weight_decay=0.01)
    else:
        optimizer = torch.optim.SGD(groups, config.train.lr, 0.9, weight_decay=0.01)
    look, used = {"side": 112, "mean": 127.5, "std": 127.5}, [0, 1, 2, 5, 6, 7]
    with closing(batches(dataset, config.data, Job(device=CPU), **look, seed=7, batch=4, start=0)) as stream:
        for step, batch in enumerate(itertools.islice(stream, 5), 1):
            spec = partial_fc.Loss(partial_fc.AM(0.35), 1.2, 16)
            loss = reference.loss(network(batch.images), centers[used], batch.labels, spec)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append(loss.item())
            for rank, rows in enumerate(np.array_split(range(8), ranks)) if step == 3 else ():
                state = optimizer.state_dict()
                head = state["param_groups"][1]["params"][0]
                state["state"][head] = {k: v[rows] if v.dim() else v for k, v in state["state"][head].items()}
                saved = {
                    "epoch": 1, "global_step": 3, "state_dict_backbone": network.state_dict(),
                    "state_dict_softmax_fc": {"weight": centers.detach()[rows]}, "state_optimizer": state,
                }  # fmt: skip
                torch.save(saved, folder / f"checkpoint_gpu_{rank}.pt")
    return curve[3:], centers.detach()[used]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_arcface_torchs_checkpoints_resume_as_they_would_there(tmp_path, optimizer):
    """The labels have a gap. Other ranks change BatchNorm, so on two only the loading is compared."""
    data = write_records(tmp_path / "set", [(p + 2 * (p > 2), file) for p, file in face_records(6, 2)])
    options = "model.name=mbf", "model.side=112", "train.batch=4", "train.steps=5", "train.schedule=constant"
    options += f"train.optimizer={optimizer}", "train.lr=1e-4", f"init.checkpoints={tmp_path}"
    one, two = (configured(data, tmp_path / name, *options) for name in ("one", "two"))
    expected, centers = their_run(one, tmp_path, ranks=3)
    assert run_all(1, Run(one))[0].value.step == 5
    assert losses(one.out) == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(tensors(one.out)["rows/weight"], centers, rtol=0, atol=2e-5)

    still = configured(data, two.out, *options, "train.lr=0")
    assert run_all(2, Run(still))[0].value.step == 5
    shards = [
        torch.load(tmp_path / f"checkpoint_gpu_{rank}.pt")["state_dict_softmax_fc"] for rank in range(3)
    ]
    assert torch.equal(
        tensors(two.out)["rows/weight"], torch.cat([s["weight"] for s in shards])[[0, 1, 2, 5, 6, 7]]
    )

    def refusal(*more):
        return run_all(1, Run(configured(data, tmp_path / "none", *options, *more)))[0].error(InputError)

    assert f"Set train.optimizer={optimizer}" in refusal("train.optimizer=muon")
    assert "Set train.epochs to more" in refusal("train.steps=3")
    (tmp_path / "checkpoint_gpu_2.pt").rename(tmp_path / "checkpoint_gpu_10.pt")
    assert "has no checkpoint_gpu_2.pt" in refusal()
    (tmp_path / "checkpoint_gpu_10.pt").unlink()
    assert "hold 6 classes" in refusal()


def test_a_folder_with_fewer_people_than_the_head_is_refused(tmp_path):
    options = "model.name=mbf", "model.side=112", "train.batch=4", f"init.checkpoints={tmp_path}"
    config = configured(people_folder(tmp_path / "people", 6, 2), tmp_path / "run", *options)
    their_run(config, tmp_path, ranks=1)
    assert "hold 8 classes, and data.train has 6" in run_all(1, Run(config))[0].error(InputError)


def test_a_run_with_its_own_checkpoint_needs_its_start_no_more(faces, trained, tmp_path):
    first = configured(faces, tmp_path, "model.name=small", f"init.model={trained}")
    (tmp_path / "config.yaml").write_text(HEADER)
    (tmp_path / "report.html").write_text("of an attempt that died before its first checkpoint")
    _, resumed = run_all(1, Run(first, stop_at=3), Run(configured(faces, tmp_path, "model.name=small")))
    assert "Resuming from step 3" in resumed.log
    assert (
        json.loads(read_model(tmp_path).provenance).items()
        >= {"from_scratch": False, "identities": 41}.items()
    )


def test_a_run_refuses_another_start_than_it_began_with(faces, trained, tmp_path):
    def config(out, *start):
        return configured(
            faces, tmp_path / out, "model.name=small", *(f"init.model={each}" for each in start)
        )

    network, settings = settled_model("small", dim=8, side=16)
    save_model(network, settings, moved := tmp_path / "moved.safetensors")
    next(network.parameters()).data += 1
    save_model(network, settings, other := tmp_path / "other.safetensors")
    runs = config("tuned", trained), config("new"), config("tuned", other), config("new", trained)
    *_, exchanged, added, resumed = run_all(
        1, *(Run(each, stop_at=1) for each in runs), Run(config("tuned", moved), stop_at=1)
    )
    assert all("did not begin with" in each.error(InputError) for each in (exchanged, added))
    assert "Resuming from step 1" in resumed.log


@pytest.mark.parametrize("key", ["init.model", "init.checkpoints"])
def test_a_start_that_a_resume_dropped_may_be_given_again(faces, tmp_path, key):
    config, dropped = configured(faces, tmp_path, f"{key}={tmp_path}"), configured(faces, tmp_path)
    saved = SimpleNamespace(config=dropped.model_dump(mode="json"), progress=Progress(inherited=True))
    require_same_parent(config, saved)
    saved.progress = Progress()
    with pytest.raises(InputError, match="did not begin with"):
        require_same_parent(config, saved)
