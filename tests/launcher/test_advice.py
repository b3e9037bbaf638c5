import json

from support.datasets import recordio_set
from support.processes import run


def test_plan_counts_the_identities_of_the_data(tmp_path):
    recordio_set(tmp_path / "faces", people=7)
    done = run(["svface", "plan", "smoke", "data.train=faces", "--gpus", 2, "--json"], tmp_path)
    result = json.loads(done.stdout)
    assert result["identities"] == 7 and result["fits"]
    assert [path.name for path in tmp_path.iterdir()] == ["faces"]


def test_plan_without_data_asks_for_a_count(tmp_path):
    done = run(["svface", "plan", "smoke", "--gpus", 2], tmp_path)
    assert done.returncode == 2 and "--identities" in done.stderr


def test_doctor_finds_the_broken_libraries_also_on_one_rank(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('libgone.so: cannot be opened')")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif sys.orig_argv[-1] == '1': sys.modules['deepspeed'] = None"
    )
    done = run(["svface", "doctor", "--json"], tmp_path, PYTHONPATH=tmp_path)
    result = json.loads(done.stdout)
    checks = {finding["check"]: finding for finding in result["checks"]}
    assert done.returncode == 1 and not result["ok"]
    assert [name for name, finding in checks.items() if finding["status"] == "failed"] == [
        "DeepSpeed",
        "ONNX",
    ]
    assert checks["DeepSpeed"]["detail"].startswith("rank 1: ModuleNotFoundError")
    assert "libgone.so" in checks["ONNX"]["detail"] and "onnxruntime" in checks["ONNX"]["remedy"]
    assert checks["collective"]["detail"].startswith("2 ranks")
