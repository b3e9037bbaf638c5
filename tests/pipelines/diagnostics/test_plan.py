import json
import re
import shutil

import pytest
import torch

from support.datasets import recordio_set
from support.footprints import Meter, face_config, sends_as_planned, step_head
from support.ranks import on_ranks
from support.training import Run, configured, run_all
from svface import InputError
from svface.pipelines.diagnostics.plan import plan
from svface.pipelines.diagnostics.speed import read_speed
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.recognize.footprint import GIB, Cluster

R100 = "model.name=r100", "model.dim=512", "train.precision=auto"


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["head.workspace_mb=4", "loss.t=1"],
        ["head.sample_rate=0.3", "train.precision=bfloat16"],
        ["head.sample_rate=0.2", "train.accumulate=2", "train.optimizer=adamw"],
        ["head.sample_rate=0.001", "train.batch=1024"],
        ["head.state_dtype=bfloat16", "head.workspace_mb=0"],
        ["head.state_dtype=bfloat16", "head.sample_rate=0.2", "train.optimizer=adamw"],
    ],
)
def test_head_memory_is_what_real_steps_hold(overrides):
    config = face_config("model.dim=48", "train.batch=128", "train.precision=float32", *overrides)
    with Meter() as meter:
        step_head(config, 20_000)
    assert plan(config, 20_000, Cluster(1, on_cpu=True)).head_bytes == pytest.approx(meter.peak, rel=0.1)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_activations_are_what_a_real_forward_pass_holds(precision):
    config = face_config("model.name=mbf", "model.side=48", "train.batch=16", f"train.precision={precision}")
    network = build_backbone(config.model)
    with Meter() as meter, torch.autocast("cpu", getattr(torch, precision), precision != "float32"):
        network(torch.randn(16, 3, 48, 48))
    planned = plan(config, 1000, Cluster(1)).memory["backbone_activations"]
    assert planned == pytest.approx(meter.peak, rel=0.1)


def test_traffic_is_what_real_ranks_send():
    cases = [
        [f"train={{zero: {stage}, precision: {precision}, reduce_dtype: {wire}, accumulate: {parts}}}"]
        for stage in (0, 1, 2)
        for precision, wire, parts in (
            ("float32", "float32", 2), ("bfloat16", "float32", 1), ("float32", "bfloat16", 2),
        )
    ]  # fmt: skip
    on_ranks(2, sends_as_planned, cases)


def test_a_hundred_million_identities_on_a_thousand_gpus():
    config = face_config(*R100, "train.batch=131072", "head.sample_rate=0.1")
    result = plan(config, 100_000_000, Cluster(1024))
    assert result.fits and not result.advice
    assert result.memory["head_state"] == 97_657 * (2 * 512 * 4 + 4)


def test_a_hundred_million_identities_fit_eight_40_gb_cards_only_in_bfloat16():
    settings, cards = [*R100, "train.batch=1024", "head.sample_rate=0.1"], Cluster(8, 40 * 10**9)
    assert "Set head.state_dtype=bfloat16." in plan(face_config(*settings), 100_000_000, cards).advice
    result = plan(face_config(*settings, "head.state_dtype=bfloat16"), 100_000_000, cards)
    assert result.fits and result.memory["head_state"] == 12_500_000 * (2 * 512 * 2 + 4)


def test_each_piece_of_advice_is_enough():
    settings = [*R100, "train.batch=2048", "head.workspace_mb=4096"]
    result = plan(face_config(*settings), 20_000_000, Cluster(8, 28 * GIB))
    assert not result.fits and len(result.advice) == 6
    for line in result.advice:
        gpus = int(found[1]) if (found := re.match(r"Use (\d+) GPUs", line)) else 8
        changed = face_config(*settings, *re.findall(r"\w+\.\w+=\w+", line))
        assert plan(changed, 20_000_000, Cluster(gpus, 28 * GIB)).fits, line


def test_no_more_gpus_are_advised_than_the_batch_splits_over():
    result = plan(face_config(*R100, "train.batch=48"), 100_000_000, Cluster(8, 16 * GIB))
    assert not result.fits and not any(re.match(r"Use \d+ GPUs", line) for line in result.advice)


def test_a_hopeless_card_and_an_uneven_batch_get_advice_too():
    result = plan(face_config(*R100, "train.batch=100"), 1000, Cluster(8, GIB))
    assert "train.batch=104" in result.advice[0] and result.advice[1].startswith("Use GPUs of")


@pytest.mark.parametrize("name", ["r18", "vit_t"])
def test_recomputing_is_planned_with_less_memory(name):
    def activations(flag):
        config = face_config(f"model.name={name}", "train.batch=512", f"train.recompute={flag}")
        return plan(config, 1000, Cluster(1)).memory["backbone_activations"]

    assert 0.1 < activations("true") / activations("false") < 0.8


def test_the_images_include_the_two_steps_that_a_gpu_fetches_ahead():
    config = face_config("model.side=32", "train.batch=64", "train.accumulate=8")
    assert plan(config, 1000, Cluster(1)).memory["images"] == (4 + 2 * 8) * 8 * 3 * 32 * 32 * 4


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Real runs on 600 images of 300 people. The first has 100 steps of 12, and small crops in half."""
    folder = tmp_path_factory.mktemp("planned")
    faces = recordio_set(folder / "faces", people=300, shots=2, side=16)
    cases = [
        ["train.epochs=2", "model.side=32", "resize={sides: 16, until: 0.5}", "log.every=10"],
        ["train.optimizer=adamw", "head.state_dtype=bfloat16"],
        ["train.optimizer=muon", "head.sample_rate=0.5"],
    ]
    common = "train.steps=null", "train.epochs=0.05", "model.dim=256"
    configs = [configured(faces, folder / str(n), *common, *case) for n, case in enumerate(cases)]
    assert all(outcome.value for outcome in run_all(1, *map(Run, configs)))
    return configs


def test_steps_and_checkpoints_are_those_of_real_runs(runs):
    for config in runs:
        planned, last = plan(config, 300, Cluster(1), 600), max(config.out.glob("checkpoints/step-*"))
        assert last.name == f"step-{planned.steps:09}"
        size = sum(file.stat().st_size for file in last.iterdir())
        assert planned.checkpoint_bytes == pytest.approx(size, rel=0.04)


def test_hours_from_a_run_leave_out_its_start_and_follow_its_sides(runs, tmp_path):
    """Its timings are replaced: a step takes 1 s with small crops and 3 s without, and a save takes 20 s."""
    config, lines = runs[0], []
    run = shutil.copytree(config.out, tmp_path / "run")
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        seconds = 10 * (1 if line["step"] <= 50 else 3) + 500 * (line["step"] in (10, 70))
        lines.append(
            line | {"samples_per_second": 120 / seconds, "seconds": {"backbone": seconds, "saving": 20}}
        )
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    longer = configured(
        "unused", "new", "train.steps=4000", "model.side=32", "resize.sides=16", "checkpoint.minutes=null"
    )
    for ranks in 1, 4:
        found = plan(longer, 300, Cluster(ranks), speed=read_speed(str(run), longer, ranks))
        assert 3600 * found.hours == pytest.approx((3000 + 3 * 1000) / ranks + 2 * 20)
        assert found.gpu_hours == ranks * found.hours and "model.dim=256" in found.hours_basis
        assert ("from 1 to 4 ranks" in found.hours_basis) == (ranks == 4)


def test_hours_from_a_number_or_from_tune(svface, tmp_path):
    def planned(*words):
        counts = "--identities", 100, "--samples", 360_000, "--gpus", 4
        return svface("plan", "smoke", "train.steps=null", "train.epochs=10", *counts, *words)

    tuned = {"overrides": ["train.zero=1"], "samples_per_second": 500, "untuned_samples_per_second": 250}
    (tmp_path / "tuned.json").write_text(json.dumps(tuned | {"device": "cpu", "ranks": 2}))
    for words, hours in ([100], 10), (["tuned.json", "train.zero=1"], 1), (["tuned.json"], 2):
        found = planned("--speed", *words, "--json").json
        assert (found["steps"], found["hours"], found["gpu_hours"]) == pytest.approx(
            (150_000, hours, 4 * hours)
        )
    assert "Time, estimated: 10 h 00 min and 40.00 GPU-hours" in planned("--speed", 100).out
    assert planned("--json").json["hours"] is None
    (tmp_path / "other.json").write_text("[]")
    for speed in "0", "nan", "typo", "other.json", ".":
        with pytest.raises(InputError, match="Give"):
            planned("--speed", speed)
