"""The main job through the svface command, as a user types it."""

import json
import signal

import numpy as np
import pytest

from support.datasets import people_folder
from support.models import pairs_bin
from support.processes import BIN, Running, free_port, is_gone, run
from support.training import checkpoints, metrics


def result(folder, *words):
    done = run([*words, "--json"], folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def project(tmp_path):
    """A user's folder, with modules of its own under names that a worker must not import."""
    for name in "pipelines", "configs", "launcher", "torch":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported the module of the user')")
    people_folder(tmp_path / "people", people=9, shots=4)
    pairs_bin(tmp_path / "dev.bin")
    return tmp_path


def test_from_crops_to_embeddings_with_a_stop_and_another_launcher(project):
    counts = {"images": 36, "identities": 9}
    assert result(project, "svface", "pack", "people", "packed").items() >= counts.items()
    assert result(project, "svface", "inspect", "packed").items() >= (counts | {"problems": []}).items()

    out = project / "run"
    train = "svface", "train", "smoke", "data.train=packed", "data.val=dev.bin", "out=run"
    with Running([*train, "train.steps=100000", "--nproc", 2], project) as job:
        job.wait_until(lambda: any(out.glob("checkpoints/step-*")))
        ranks = job.descendants()
        second = run([*train, "train.steps=100000"], project)
        job.process.send_signal(signal.SIGTERM)
        stopped = job.finish()
    assert second.returncode == 2 and "another job is training there" in second.stderr
    assert stopped.returncode == 75 and all(is_gone(rank.pid) for rank in ranks)
    step = checkpoints(out)[-1]
    assert f"Stopped and saved at step {step} of" in stopped.stderr

    torchrun = "torchrun", "--nproc-per-node=3", f"--master-port={free_port()}", "--no-python"
    trained = result(project, *torchrun, *train, f"train.steps={step + 3}")
    assert [line["step"] for line in metrics(out)] == list(range(1, step + 4))
    assert (trained["step"], trained["loss"]) == (step + 3, metrics(out)[-1]["loss"])

    assert result(project, "svface", "export", "run", "face.onnx")["max_error"] < 1e-4
    verified = result(project, "svface", "eval", "pairs", "face.onnx", "dev.bin")
    assert verified["accuracy"] == trained["val"]["dev"]
    (project / "people.txt").write_text(
        "\n".join(f"person_00{p}/{s}.jpg" for p in range(5) for s in range(4))
    )
    (project / "others.txt").write_text("\n".join(f"person_00{p}/0.jpg" for p in range(5, 9)))
    lists = "people.txt", "others.txt", "--images", "people", "--nproc", 2
    searched = result(project, "svface", "eval", "megaface", "run", *lists)
    assert (searched["probe_pairs"], searched["impostor_pairs"], searched["tar"]) == (60, 80, None)
    page = project / result(project, "svface", "report", "run")["report"]
    assert f"megaface-4: Rank 1<td><b>{searched['accuracy']:.4f}" in page.read_text()
    result(project, "svface", "embed", "run", "people", "faces.npz", "--aligned")
    embedded = np.load(project / "faces.npz")
    assert embedded["paths"][0] == "person_000/0.jpg"
    np.testing.assert_allclose(np.linalg.norm(embedded["embeddings"], axis=1), np.ones(36), rtol=1e-5)
    two = "people/person_000/0.jpg", "people/person_001/0.jpg"
    cosine = result(project, "svface", "compare", "face.onnx", *two, "--aligned")["cosine"]
    assert cosine == pytest.approx(np.dot(*embedded["embeddings"][[0, 4]]), abs=1e-4)


def test_the_deepspeed_launcher_runs_bench_train(tmp_path):
    people_folder(tmp_path / "people")
    launcher = "deepspeed", "--num_accelerators=2", f"--master_port={free_port()}", "--no_python"
    words = BIN / "svface", "bench", "train", "smoke", "data.train=people", "--steps", 2, "--json"
    done = run([*launcher, *words], tmp_path, OMPI_COMM_WORLD_LOCAL_RANK=1)  # as if mpirun had started it
    assert done.returncode == 0, done.stderr
    (line,) = [line for line in done.stdout.splitlines() if line.startswith("{")]
    assert list(json.loads(line)["seconds"]) == ["data", "backbone", "head", "waiting"]


def test_the_demo_ends_with_its_accuracy_and_its_model(tmp_path):
    done = run(["svface", "demo", "--out", "here", "train.steps=20"], tmp_path)
    assert "leaves this stage out" not in done.stderr and "darker" in done.stderr
    assert (tmp_path / "here/deployed/named/together.jpg").is_file()
    page = (tmp_path / "here/report.html").read_text()
    assert "Groups at the shared threshold" in page and "Stored thresholds" in page
    accuracy, model = done.stdout.splitlines()
    assert accuracy.endswith(f"unseen people: {metrics(tmp_path / 'here')[-1]['val']['synthetic']:.4f}")
    assert model == f"ONNX model: {tmp_path}/here/model.onnx" and (tmp_path / "here/model.onnx").is_file()


def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path):
    done = run(["svface", "train", "smoke", "data.train=gone", "--nproc", 2, "--json"], tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("\n") == 1 and "gone: does not exist" in done.stderr
    assert not list(tmp_path.iterdir())
