import json

from support.processes import run


def test_bench_head_gives_a_row_for_each_head(tmp_path):
    sizes = ["--classes", 500, "--batch", 8, "--dim", 8, "--steps", 1, "--no-bfloat16"]
    done = run(["svface", "bench", "head", *sizes, "--json"], tmp_path)
    baseline, own = json.loads(done.stdout)["rows"]
    assert (baseline["head"], own["head"]) == ("baseline", "svface")
    assert own["speedup"] == baseline["seconds"] / own["seconds"]
    assert own["floor_seconds"] > own["products_seconds"] > 0
