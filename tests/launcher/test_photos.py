"""From raw photos onwards, through the svface command."""

import json
import signal

import numpy as np
import pytest

from support.datasets import encode
from support.models import pooling_model
from support.photos import labelled_photos, portraits
from support.processes import BIN, Running, is_gone, run, wait_until
from svface.pipelines.data.photos.images import decode_image


def results(folder, *words):
    done = run([*words, "--json"], folder)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_detect_the_demo_and_embed_take_raw_photos(tmp_path):
    marked = portraits(tmp_path / "photos", "abcdef", shots=3)
    (tmp_path / "photos/a/blank.png").write_bytes(encode(np.zeros((50, 50, 3), np.uint8), "PNG"))
    (tmp_path / "photos/a/cut.jpg").touch()
    found = {
        line["path"]: line for line in results(tmp_path, "svface", "detect", "photos", "--draw", "drawn")
    }
    assert found.pop("a/blank.png")["faces"] == [] and "empty" in found.pop("a/cut.jpg")["error"]
    assert list(found) == list(marked)
    for path, points in marked.items():
        (face,) = found[path]["faces"]
        assert face["score"] >= 0.5 and np.abs(face["landmarks"] - points).max() < 10
        assert (face["box"][:2] < points).all() and (points < face["box"][2:]).all()
    drawn, photo = (
        decode_image((tmp_path / folder / "a/0.jpg").read_bytes()) for folder in ("drawn", "photos")
    )
    assert 0.01 < (np.abs(drawn - photo.astype(int)).max(2) > 40).mean() < 0.2

    demo = "svface", "demo", "--photos", "photos", "--out", "run", "train.steps=8", "train.batch=8"
    (trained,) = results(tmp_path, *demo)
    assert (
        list(trained["val"]) == ["held-out"] and len((tmp_path / "run/held-out.txt").read_text().split()) == 2
    )
    pooling_model(tmp_path / "m.onnx")  # after eight steps, the run's own gives all faces one embedding
    (embedded,) = results(tmp_path, "svface", "embed", "m.onnx", "photos", "faces.npz")
    assert len(embedded["skipped"]) == 2 and np.load(tmp_path / "faces.npz")["paths"].tolist() == list(marked)


@pytest.mark.skipif(not (BIN / "mpirun").exists(), reason="needs mpirun: install the dev extra")
def test_a_killed_alignment_is_finished_under_another_launcher(tmp_path):
    portraits(tmp_path / "few", "abc", shots=1)
    for number in range(600):
        (tmp_path / "photos" / f"{number % 7}").mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / f"{number % 7}/{number}.jpg").symlink_to(tmp_path / "few/a/0.jpg")
    command = "svface", "align", "photos", "crops"
    with Running([*command, "--nproc", 2], tmp_path) as job:
        job.wait_until(lambda: any(tmp_path.glob("crops/parts/0*.rec")))
        ranks = job.descendants()
        job.process.send_signal(signal.SIGKILL)
        wait_until(lambda: all(is_gone(rank.pid) for rank in ranks))
    assert not (tmp_path / "crops/aligned.json").exists()
    counts = {"images": 600, "identities": 7}
    assert results(tmp_path, "mpirun", "-n", 2, *command)[0].items() >= (counts | {"skipped": 0}).items()
    assert results(tmp_path, "svface", "pack", "crops", "packed")[0].items() >= counts.items()


def test_a_detectors_life_cycle(tmp_path):
    labelled_photos(tmp_path)
    small = "data.train=label.txt", "data.crop=64", "train.batch=4", "train.steps=2", "model.init=default"
    (trained,) = results(tmp_path, "svface", "detector", "train", "compact", *small, "out=run")
    assert trained["step"] == 2 and (tmp_path / "run/report.html").exists()
    assert results(tmp_path, "svface", "detector", "export", "run", "own.onnx")[0]["max_error"] < 1e-2
    (scores,) = results(tmp_path, "svface", "detector", "eval", "own.onnx", "label.txt", "--curves", "pr.svg")
    assert scores["photos"] == 12 and scores["ap"]["all"] > 0.8
    assert f"AP {scores['ap']['all']:.3f}" in (tmp_path / "pr.svg").read_text()
    (bench,) = results(tmp_path, "svface", "bench", "detect", "images", "--detector", "own.onnx")
    assert list(bench["photos_per_second"]) == ["svface", "svface align"] and bench["photos"] == 12
