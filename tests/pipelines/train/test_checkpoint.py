"""Which checkpoints are written and kept, and what happens when writing or reading one goes wrong."""

import json
import resource
import shutil
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.models import load_model
from support.training import (
    Run,
    assert_identical,
    checkpoints,
    configured,
    folder_at,
    run_all,
    tensors,
)
from svface.pipelines.checkpoints import checkpoint, history
from svface.pipelines.checkpoints.checkpoint import Checkpoint, Damaged, Manifest, Progress, TaskState
from svface.pipelines.checkpoints.writer import CheckpointWriter
from svface.pipelines.diagnostics.meters import memory
from svface.pipelines.report.page import write_report
from svface.pipelines.runtime.errors import InputError, SvfaceError
from svface.pipelines.train import saver

SETTINGS = "train.steps=6", "checkpoint.every=2", "head.sample_rate=0.5"


@pytest.fixture(scope="module")
def runs(faces, tmp_path_factory):
    """A finished run on two ranks, and the same one stopped at step 4."""
    whole, begun = (configured(faces, tmp_path_factory.mktemp("run"), *SETTINGS) for _ in range(2))
    run_all(2, Run(whole), Run(begun, stop_at=4))
    return whole.out, begun.out


def flip_a_bit(path, at=-1):
    content = bytearray(path.read_bytes())
    content[at % len(content)] ^= 1
    path.write_bytes(content)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


DAMAGE = [
    ("rows-000000021-000000041.safetensors", flip_a_bit),  # only rank 1 reads it
    ("rows-000000000-000000021.safetensors", Path.unlink),
    ("backbone.safetensors", lambda path: path.write_bytes(path.read_bytes()[:100])),
    ("optimizer.safetensors", lambda path: path.write_bytes(b"")),
    ("manifest.json", Path.unlink),
    ("manifest.json", lambda path: path.write_bytes(b"\0" * 100)),
    ("manifest.json", lambda path: replace_text(path, '"samples": 48', '"samples": 49')),
]


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(faces, runs, tmp_path):
    whole, begun = runs
    copies = [shutil.copytree(begun, tmp_path / str(number)) for number in range(len(DAMAGE))]
    for run, (name, damage) in zip(copies, DAMAGE, strict=True):
        damage(folder_at(run, 4) / name)
    outcomes = run_all(2, *(Run(configured(faces, run, *SETTINGS)) for run in copies))
    for run, (name, _), outcome in zip(copies, DAMAGE, outcomes, strict=True):
        assert f"damaged: {folder_at(run, 4) / name}" in outcome.log and "from step 2" in outcome.log
        assert checkpoints(run) == [2, 4, "step-000000004.damaged", 6]
        assert_identical(run, whole)


def test_a_run_with_no_checkpoint_that_it_can_use_is_left_alone(faces, runs, tmp_path):
    damaged, newer = (shutil.copytree(runs[1], tmp_path / name) for name in ("damaged", "newer"))
    for step in 2, 4:
        flip_a_bit(folder_at(damaged, step) / "shared.safetensors")
    fields = json.loads((path := folder_at(newer, 4) / "manifest.json").read_text()) | {"format": 2}
    del fields["crc32"]
    path.write_text(json.dumps(fields | {"crc32": zlib.crc32(json.dumps(fields, sort_keys=True).encode())}))

    first, second = run_all(2, *(Run(configured(faces, run, *SETTINGS)) for run in (damaged, newer)))
    assert "has no valid checkpoint" in first.error(InputError)
    assert "has checkpoint format 2" in second.error(InputError)
    assert checkpoints(damaged) == checkpoints(newer) == [2, 4]


@pytest.mark.parametrize(
    ("held", "fault"),
    [
        ([(0, 21)], "lacks rows 21 to 40"),
        ([(21, 41)], "lacks rows 0 to 20"),
        ([(0, 10), (12, 41)], "lacks rows 10 to 11"),
        ([(0, 21), (20, 41)], "repeats rows 20 to 20"),
        ([], "lacks rows 0 to 40"),
    ],
)
def test_the_parts_must_hold_each_row_once(runs, held, fault):
    found = Checkpoint.open(folder_at(runs[0], 6))
    found.verify(range(41))
    found.manifest.parts = [found.manifest.parts[-1].model_copy(update={"rows": rows}) for rows in held]
    with pytest.raises(Damaged, match=fault):
        found.verify(range(41))


@given(st.integers(0, 10_000), st.integers(0, 7))
def test_no_flipped_bit_changes_what_a_manifest_says(runs, tmp_path_factory, at, bit):
    valid, folder = folder_at(runs[0], 6), tmp_path_factory.mktemp("checkpoint")
    content = bytearray((valid / "manifest.json").read_bytes())
    content[at % len(content)] ^= 1 << bit
    (folder / "manifest.json").write_bytes(content)
    try:
        found = Checkpoint.open(folder)
    except Damaged:
        return
    assert found.manifest == Checkpoint.open(valid).manifest


@dataclass
class OnAFullDisk(Run):
    rank: int = 0
    file_bytes: int = 0

    def __call__(self, job):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        if job.rank == self.rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.file_bytes, before[1]))
        try:
            return super().__call__(job)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_stops_all_ranks_and_loses_nothing(faces, runs, tmp_path):
    whole, begun = runs
    config = configured(faces, shutil.copytree(begun, tmp_path / "run"), *SETTINGS)
    logged = (begun / "metrics.jsonl").stat().st_size + 20
    in_rows, in_backbone, in_metrics = run_all(
        2,
        OnAFullDisk(config, rank=1, file_bytes=1000),
        OnAFullDisk(config, rank=0, file_bytes=10_000),
        OnAFullDisk(config, rank=0, file_bytes=max(logged, (begun / "config.yaml").stat().st_size + 100)),
    )
    for outcome in in_rows, in_backbone:
        assert "step-000000006: cannot be written" in outcome.error(SvfaceError)
    assert f"{config.out}: cannot be written" in in_metrics.error(InputError)
    assert checkpoints(config.out) == [2, 4]
    assert "from step 4" in run_all(2, Run(config))[0].log
    assert_identical(config.out, whole)


class Scored(Run):
    """Validation gives the score in SCORES for the step."""

    SCORES = (0.5, 0.6, 0.9, 0.7, 0.8, 0.6, 0.5, 0.8, 0.7, 0.6)

    def meddle(self, task):
        task.validate = lambda _: {"dev": self.SCORES[task.head.steps - 1]}


def test_the_newest_few_and_the_best_stay_also_across_a_resume(faces, tmp_path):
    config = configured(faces, tmp_path, "checkpoint.every=2", "checkpoint.keep=2", "log.validate_every=1")
    _, finished = run_all(2, Scored(config, stop_at=5), Scored(config))
    assert checkpoints(tmp_path) == [3, 8, 10]
    assert (finished.value.best.step, finished.value.val) == (3, {"dev": 0.6})
    assert "is not the last.</b> Step 3 validated at dev 0.9000" in write_report(tmp_path).read_text()


class ScoredOnEach(Scored):
    def meddle(self, task):
        task.validate = lambda _: {
            path.stem: self.SCORES[task.head.steps - 1] for path in self.config.data.val
        }


def test_the_best_checkpoint_stays_when_the_validation_sets_change(faces, pairs, tmp_path):
    other, copy = (shutil.copy(pairs, tmp_path / name) for name in ("other.bin", "dev.bin"))
    settings = "checkpoint.every=2", "checkpoint.keep=1", "log.validate_every=1"
    begun = [configured(faces, tmp_path / name, *settings, f"data.val={pairs}") for name in "ab"]
    run_all(
        1,
        ScoredOnEach(begun[0], stop_at=5),
        ScoredOnEach(configured(faces, tmp_path / "a", *settings, f"data.val=[{pairs},{other}]")),
        ScoredOnEach(begun[1], stop_at=3),  # before step 3 is validated, which beats step 2
        ScoredOnEach(configured(faces, tmp_path / "b", *settings, f"data.val={copy}")),
    )
    assert checkpoints(tmp_path / "a") == [3, 8, 10] and checkpoints(tmp_path / "b") == [3, 10]


def test_a_step_that_is_damaged_twice_is_kept_twice(tmp_path):
    for _ in range(2):
        folder_at(tmp_path, 4).mkdir(parents=True)
        history.set_aside([folder_at(tmp_path, 4)])
    assert checkpoints(tmp_path) == ["step-000000004.damaged", "step-000000004.damaged-2"]


@pytest.mark.quick
def test_scores_on_other_sets_do_not_compete():
    progress = Progress()
    scores = {"easy": 0.9}, {"easy": 0.8}, {}, {"hard": 0.6}, {"hard": 0.6}, {"hard": 0.5}
    assert [progress.record(each) for each in scores] == [True, False, False, True, True, False]


class FastClock(Run):
    """On the last rank alone, a step takes 25 minutes."""

    def __call__(self, job):
        with pytest.MonkeyPatch.context() as patch:
            if job.rank == job.world_size - 1:
                patch.setattr(saver, "monotonic", lambda: 25 * 60 * self.steps)
            self.steps = 0
            return super().__call__(job)

    def meddle(self, task):
        task.network.register_forward_hook(lambda *_: setattr(self, "steps", self.steps + 1))


def test_one_ranks_clock_makes_all_save(faces, tmp_path):
    timed, untimed = (
        configured(faces, tmp_path / minutes, f"checkpoint.minutes={minutes}", "checkpoint.keep=9")
        for minutes in ("60", "null")
    )
    run_all(2, FastClock(timed), FastClock(untimed))
    assert (checkpoints(timed.out), checkpoints(untimed.out)) == ([3, 6, 9, 10], [10])


def test_an_unfinished_run_and_a_checkpoint_are_models(runs, tmp_path):
    run = shutil.copytree(runs[1], tmp_path / "run")

    def assert_gives_step(path, step):
        saved = tensors(runs[1], step)
        for name, value in load_model(path)[0].state_dict().items():
            assert torch.equal(value, saved[f"backbone/{name}"])

    assert_gives_step(folder_at(run, 2), 2)
    assert_gives_step(run, 4)
    flip_a_bit(folder_at(run, 4) / "backbone.safetensors")
    assert_gives_step(run, 2)
    with pytest.raises(InputError, match="is damaged"):
        load_model(folder_at(run, 4))
    with pytest.raises(InputError, match="holds no model and no checkpoint"):
        load_model(tmp_path)


@dataclass
class BigHead:
    """Save or load 192 MiB of rows, and return how far the peak memory rose, as a share of the shard."""

    folder: Path
    saving: bool

    def __call__(self, job):
        checkpoint.MAX_FILE_BYTES = 8 << 20
        each = 24_576 * 2 // job.world_size
        rows = range(job.rank * each, (job.rank + 1) * each)
        numbers = torch.arange(rows.start, rows.stop, dtype=torch.float32)[:, None]
        tables = {"weight": numbers.repeat(1, 512), "momentum": -numbers.repeat(1, 512)}
        state = TaskState({}, rows, tables if self.saving else {n: t.fill_(0.5) for n, t in tables.items()})

        Path("/proc/self/clear_refs").write_text("5")  # it resets the peak
        before, _ = memory(job.device)
        if self.saving:
            manifest = Manifest(progress=Progress(), config={}, fingerprint="", world_size=job.world_size)
            writer = CheckpointWriter(job, lambda work: work())
            writer.start(self.folder, manifest, checkpoint.own_files({}, state, job))
            writer.wait()
        else:
            Checkpoint.open(self.folder).verify(rows)
            Checkpoint.open(self.folder).fill(state)
        rise = memory(job.device)[1] - before
        assert (tables["weight"] == numbers).all() and (tables["momentum"] == -numbers).all()
        return rise / sum(table.nbytes for table in tables.values())


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_saving_and_loading_need_no_second_copy_of_a_shard(tmp_path):
    folder = tmp_path / "step"
    assert max(run_all(2, BigHead(folder, saving=True))[0].results) < 0.25
    sizes = [path.stat().st_size for path in folder.glob("rows-*")]
    assert len(sizes) > 24 and max(sizes) <= 8 << 20
    assert max(run_all(3, BigHead(folder, saving=False))[0].results) < 0.5
    shutil.rmtree(folder)
