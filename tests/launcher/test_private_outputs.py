"""What comes of private photos is private, and nothing keeps faces unasked."""

import json
import os
import subprocess

import pytest

from support.datasets import people_folder
from support.models import pairs_bin, pooling_model, settled_model
from support.photos import portraits
from support.training import configured
from svface import Gallery, Recognizer, export, train
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.runtime import files


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(path):
    """The files at or below `path` that others may read by their own mode, and `path` if it is open."""
    files = [path, *(file for file in path.rglob("*") if file.is_file())]
    return [file for file in files if file.stat().st_mode & 0o077]


def test_no_command_opens_up_private_photos(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx", side=112)
    portraits(tmp_path / "photos", "ab", shots=2)
    people_folder(tmp_path / "crops", side=112)
    (tmp_path / "people.csv").write_text("photos/a/0.jpg,a\nphotos/b/0.jpg,b\n")
    (tmp_path / "crops.csv").write_text(
        "".join(f"{path.relative_to(tmp_path)}\n" for path in tmp_path.glob("crops/*/*"))
    )
    pair = "crops/person_000/0.jpg crops/person_00{}/1.jpg {}\n"
    (tmp_path / "pairs.txt").write_text((pair.format(0, 1) + pair.format(1, 0)) * 10)
    svface("embed", "m.onnx", "photos", "public.npz")
    assert open_to_others(tmp_path / "public.npz")

    for name in "photos", "crops":
        (tmp_path / name).chmod(0o700)
    for line in [
        "align photos aligned",
        "align people.csv aligned-list",
        "pack crops packed",
        "pack crops.csv packed-list",
        "pack pairs.txt pairs.bin",
        "clean m.onnx crops cleaned",
        "clean m.onnx crops.csv cleaned-list",
        "embed m.onnx people.csv faces.npz",
        "enroll m.onnx people.csv gallery",
        "identify m.onnx gallery photos --draw named",
        "detect photos --draw drawn",
        "eval pairs m.onnx pairs.txt --save scores.json",
        "report scores.json --out page.html",
    ]:
        svface(*line.split())
        assert not open_to_others(tmp_path / line.split()[-1]), line
    Gallery("from-python", Recognizer("m.onnx")).enroll("a", "photos/a/0.jpg")
    train(configured(tmp_path / "crops", tmp_path / "run", "train.steps=2"))
    assert not open_to_others(tmp_path / "from-python") and not open_to_others(tmp_path / "run")


def test_saved_results_hold_pictures_only_on_request(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    pairs_bin(tmp_path / "dev.bin")
    for flags in [], ["--pictures"]:
        svface("eval", "pairs", "m.onnx", "dev.bin", "--save", "scores.json", *flags)
        worst = json.loads((tmp_path / "scores.json").read_text())["worst"]
        assert {bool(pair["jpegs"]) for pair in worst} == {bool(flags)}


def test_the_cache_is_private_and_any_command_expires_its_embeddings(svface, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (cache := tmp_path / "svface").mkdir()
    pooling_model(tmp_path / "m.onnx")
    pairs_bin(tmp_path / "dev.bin")
    svface("eval", "pairs", "m.onnx", "dev.bin")
    (folder,) = cache.glob("embeddings-*/*")
    assert cache.stat().st_mode & 0o777 == 0o700 and list(folder.iterdir())
    block, new = next(folder.iterdir()), folder / "new.npy"
    os.utime(block, (0, 0))
    new.touch()
    svface("inspect", people_folder(tmp_path / "people"))
    assert new.exists() and not block.exists()


@pytest.mark.parametrize(
    ("photos", "closed", "mode"),
    [("photos", "", 0o644), ("photos", "photos", 0o600), ("photos", "gallery", 0o600), ("a.csv", "", 0o600)],
)
def test_a_jobs_log_is_as_private_as_its_photos(svface, tmp_path, photos, closed, mode):
    for name in "photos", "gallery":
        (tmp_path / name).mkdir(0o700 if name == closed else 0o755)
    words = f"submit --dry-run --json --no-check-data -- identify m.onnx gallery {photos}"
    script = json.loads(svface(*words.split()).out)["script"]
    with (tmp_path / "job.log").open("a") as log:
        subprocess.run(["bash", "-c", script.partition("svface_folder=")[0]], stdout=log, check=True)
    assert (tmp_path / "job.log").stat().st_mode & 0o777 == mode


def test_a_run_among_other_files_is_private_from_the_start(tmp_path, monkeypatch):
    crops = sorted(people_folder(tmp_path / "vault").glob("*/*"))
    crops[0].write_bytes(b"corrupt")
    (tmp_path / "vault").chmod(0o700)
    (listed := tmp_path / "crops.csv").write_text("".join(f"{path},{path.parent.name}\n" for path in crops))
    (run := tmp_path / "run").mkdir()
    (run / "notes.txt").touch()
    seen, publish = set(), files.publish

    def watched(draft, target):
        publish(draft, target)
        seen.update(path for entry in run.iterdir() for path in open_to_others(entry))

    monkeypatch.setattr(files, "publish", watched)
    train(configured(listed, run, "train.steps=null", "train.epochs=1"))
    assert (run / "broken.txt").exists() and (run / "model.onnx").exists()
    # The lock says nothing of the data, and a closed folder guards its files.
    names = {path.relative_to(run).parts[0] for path in seen}
    assert names - {".lock", ".owner", "checkpoints", "tensorboard"} == {"notes.txt"}
    assert not seen & {run / "checkpoints", run / "tensorboard"}


def test_an_export_is_as_private_as_its_model(tmp_path):
    (tmp_path / "vault").mkdir(0o700)
    save_model(*settled_model(), model := tmp_path / "vault/model.safetensors")
    for name, precision in ("a.safetensors", "float32"), ("b.onnx", "float32"), ("c.onnx", "float16"):
        export(model, tmp_path / name, precision=precision)
        assert not open_to_others(tmp_path / name)
