import json

from support.datasets import recordio_set
from support.processes import run


def test_bench_head_gives_a_row_for_each_head(tmp_path):
    sizes = ["--classes", 500, "--batch", 8, "--dim", 8, "--steps", 1, "--no-bfloat16"]
    done = run(["svface", "bench", "head", *sizes, "--json"], tmp_path)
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
