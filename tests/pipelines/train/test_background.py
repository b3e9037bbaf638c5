"""Training waits for a copy to memory, and not for the disk."""

import errno
import threading
from dataclasses import dataclass

import pytest
import torch

from support.training import NOISY, Run, assert_identical, checkpoints, configured, run_all, tensors
from svface.pipelines.checkpoints import snapshot, writer
from svface.pipelines.checkpoints.checkpoint import PartContents
from svface.pipelines.runtime.errors import Stopped, SvfaceError
from svface.pipelines.runtime.hardware import memory

SETTINGS = *NOISY, "train.steps=8", "checkpoint.every=4"
MIB = 1 << 20


@dataclass
class OnASlowDisk(Run):
    """The last rank writes nothing until the 6th step has begun, or fails to."""

    fails: bool = False
    spare: int = 1 << 40

    def __call__(self, job):
        self.passes, self.ready, write_part = 0, threading.Event(), writer.write_part

        def write_late(*arguments):
            assert not self.spare or self.ready.wait(60)
            self.passes_when_written.append(self.passes)
            if self.fails:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write_part(*arguments)

        self.passes_when_written = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(snapshot, "spare_memory", lambda used: self.spare)
            if job.rank == job.world_size - 1:
                patch.setattr(writer, "write_part", write_late)
            super().__call__(job)
        return self.passes_when_written

    def meddle(self, task):
        def count(*_):
            self.passes += 1
            if self.passes == 6:
                self.ready.set()

        task.network.register_forward_hook(count)


def test_steps_continue_beside_the_write_which_holds_the_step_that_was_due(faces, tmp_path):
    slow, stopped, short, failing, at_once = (
        configured(faces, tmp_path / name, *SETTINGS) for name in "abcde"
    )
    outcomes = run_all(
        2,
        OnASlowDisk(slow),
        OnASlowDisk(stopped, stop_at=6),
        OnASlowDisk(short, spare=0),
        OnASlowDisk(failing, fails=True),
        Run(at_once, stop_at=4),
    )
    assert outcomes[0].results[1][0] >= 6 and "Training waited for" in outcomes[0].log
    assert "saved at step 6" in outcomes[1].error(Stopped) and checkpoints(stopped.out) == [4, 6]
    assert outcomes[2].results[1] == [4, 8] and "no memory to spare" in outcomes[2].log
    assert "step-000000004: cannot be written" in outcomes[3].error(SvfaceError)
    assert checkpoints(failing.out) == []
    for config in slow, stopped, short:
        torch.testing.assert_close(tensors(config.out, 4), tensors(at_once.out, 4), rtol=0, atol=0)
    assert_identical(slow.out, short.out)


def copy_with_little_memory(job):
    """Whether a copy is made with room for all ranks, and with room for one and a half."""
    table = torch.rand(4, 64, 64, 64).contiguous(memory_format=torch.channels_last)
    made, snapshot._peak_memory = [], lambda: 0
    for ranks in job.world_size, 1.5:
        snapshot.spare_memory = lambda used: ranks * (table.nbytes + snapshot.RESERVE)  # noqa: B023
        made.append(snapshot.Snapshots(job).take([PartContents("rows", {"weight": table})]))
    copy = made[0][0].tensors["weight"]
    return copy.is_contiguous() and torch.equal(copy, table) and copy.data_ptr() != table.data_ptr(), made[1]


def test_the_ranks_of_a_node_share_its_spare_memory():
    assert run_all(2, copy_with_little_memory)[0].results == [(True, None)] * 2


V2 = {"memory.current": 900 * MIB, "memory.stat": f"anon 1\nactive_file {50 * MIB}\ninactive_file {MIB}\n"}
V1 = {"memory.usage_in_bytes": 900 * MIB, "memory.stat": f"total_active_file {MIB}\ntotal_inactive_file 0\n"}
UNLIMITED = V2 | {"memory.max": "max"}


@pytest.mark.parametrize(
    ("cgroup", "folders", "variables", "mib"),
    [
        ("0::/job/task", {"job": V2 | {"memory.max": 1000 * MIB}, "job/task": UNLIMITED}, {}, 151),
        ("0::/hidden/by/a/container", {".": UNLIMITED | {"memory.high": 950 * MIB}}, {}, 101),
        ("4:memory:/job\n1:cpu:/\n0::/", {"memory/job": V1 | {"memory.limit_in_bytes": 910 * MIB}}, {}, 11),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "100"}, 70),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "4"}, 10),
    ],
)  # fmt: skip
def test_spare_memory_heeds_the_jobs_limits(cgroup, folders, variables, mib, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(cgroup)
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / folder / name).write_text(f"{value}".rstrip() + "\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory.spare_memory(used_by_job=30 * MIB) == mib * MIB
