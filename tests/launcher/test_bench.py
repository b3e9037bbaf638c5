import json
import platform

import pytest

from support.datasets import recordio_set
from support.processes import run
from svface.pipelines.diagnostics.bench.head import Case, HeadTiming, measure_alone
from svface.pipelines.diagnostics.bench.train import WARM_UP_STEPS


def test_bench_head_gives_a_row_for_each_head(tmp_path):
    sizes = ["--classes", 500, "--batch", 8, "--dim", 8, "--steps", 1, "--no-bfloat16"]
    done = run(["svface", "bench", "head", *sizes, "--state-dtype", "bfloat16", "--json"], tmp_path)
    baseline, own = json.loads(done.stdout)["rows"]
    assert (baseline["head"], own["head"]) == ("baseline", "svface")
    assert own["speedup"] == baseline["seconds"] / own["seconds"]
    assert own["floor_seconds"] > own["products_seconds"] > 0


def test_bench_train_takes_turns_with_a_plain_loop(tmp_path):
    data = f"data.train={recordio_set(tmp_path / 'faces', people=8, shots=2, side=16)}"
    command = ["svface", "bench", "train", "smoke", data, "train.precision=float32", "--steps", 3]
    result = json.loads(run([*command, "--baseline", "--classes", 100, "--json"], tmp_path).stdout)
    peer = result["peer"]
    assert (result["mode"], result["precision"], peer["name"]) == ("eager", "float32", "baseline")
    assert len(peer["speedups"]) == 3 and peer["speedup"] == sorted(peer["speedups"])[1]
    assert result["skipped_share"] == 0
    assert set(result["seconds"]) == {"data", "backbone", "head", "waiting"}

    assert json.loads(run([*command[:-1], 1, "--json"], tmp_path).stdout)["seconds"]["data"] > 0
    refused = run([*command, "--peer", tmp_path], tmp_path)
    assert refused.returncode == 2 and "Give a checkout of arcface_torch" in refused.stderr


PROBING_HEAD = """
import os, psutil, torch

class PartialFC_V2(torch.nn.Module):
    def __init__(self, margin, dim, classes, rate):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(dim))

    def forward(self, embeddings, labels):
        block, process = b"x" * (100 << 20), psutil.Process()
        held = process.memory_info().rss
        del block
        with open(os.environ["PROBES"], "a") as file:
            print(held - process.memory_info().rss < 50 << 20, torch.get_num_threads(), file=file)
        return (embeddings @ self.weight).mean()
"""
NETWORK = """
from torch import nn
def get_model(name, dropout, fp16, num_features):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_features))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is a setting of glibc")
def test_a_peer_is_timed_with_the_allocator_threads_and_warm_up_of_svface(tmp_path, monkeypatch):
    """The checkout's head notes in each step whether freed pages stay with its process, and its threads."""
    (tmp_path / "partial_fc_v2.py").write_text(PROBING_HEAD)
    (tmp_path / "losses.py").write_text("CombinedMarginLoss = print")
    (tmp_path / "backbones.py").write_text(NETWORK)

    monkeypatch.setenv("PROBES", str(tmp_path / "head"))
    measure_alone(
        Case(100, batch=4, dim=4, threads=3, steps=2), HeadTiming("arcface_torch", "float32"), tmp_path
    )
    assert (tmp_path / "head").read_text().splitlines()[-4:] == ["True 3"] * 4

    data = f"data.train={recordio_set(tmp_path / 'faces', people=4, shots=2, side=16)}"
    keys = data, "model.side=112", "train.batch=4", "train.precision=float32", "data.loader=torch"
    command = ["svface", "bench", "train", "smoke", *keys, "--steps", 2, "--peer", tmp_path]
    assert run(command, tmp_path, PROBES="train", OMP_NUM_THREADS=1).returncode == 0
    assert (tmp_path / "train").read_text().splitlines() == ["True 1"] * (1 + WARM_UP_STEPS["cpu"] + 2)
