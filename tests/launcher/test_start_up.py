"""Importing torch takes seconds, so a command that computes nothing with it must not import it."""

import shutil
import sys
from ctypes.util import find_library
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from support.datasets import people_folder
from support.photos import portraits
from support.processes import run
from svface.pipelines.recognize.head_settings import MARGINS, LossSettings
from svface.pipelines.recognize.loss import build_loss
from svface.pipelines.recognize.preflight import is_usual

STORED = Path(__file__).parents[1] / "pipelines"
COMMAND = """
import atexit, sys
atexit.register(lambda: print("torch imported:", "torch" in sys.modules))
from svface.launcher.cli import main
main()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(STORED / "train/format_1", tmp_path_factory.mktemp("start") / "work")
    (folder / "run/config.yaml").write_text("seed: 0\n")
    shutil.copy(STORED / "models/model_v1.safetensors", folder / "run/model.safetensors")
    photos = sorted(people_folder(folder / "people").rglob("*.jpg"))
    paths = [str(photo.relative_to(folder / "people")) for photo in photos]
    np.savez(
        folder / "saved.npz", paths=paths, embeddings=np.random.default_rng(0).normal(size=(len(paths), 8))
    )
    shutil.copy(STORED / "models/model_v1.onnx", folder / "model.onnx")
    portraits(folder / "photos", ["a", "b"])
    return folder


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("train smoke data.train=data train.lr=fast", 2, "train.lr"),
        ("train smoke data.train=typo out=new", 2, "typo: does not exist"),
        ("align typo new", 2, "typo: no such"),
        ("clean model.onnx typo new", 2, "typo: no such"),
        ("eval pairs run typo.bin", 2, "typo.bin: no such"),
        ("embed typo people new.npz", 2, "typo: no such"),
        ("export typo new.onnx", 2, "typo: no such"),
        ("eval verify saved.npz people", 0, "12 genuine and 54 impostor pairs"),
        ("compare model.onnx people/person_000/0.jpg people/person_000/1.jpg --aligned", 0, "Cosine"),
        ("eval verify model.onnx people --aligned", 0, "12 genuine and 54 impostor pairs"),
        ("align photos crops", 0, "Aligned 4 photos of 2 identities"),
        ("clean model.onnx people cleaned --merge-threshold 0.9", 0, "Of 12 images"),
        ("report run", 0, "report.html"),
        ("submit smoke data.train=data out=queued --dry-run", 0, "#SBATCH"),
    ],
)
@pytest.mark.skipif(bool(find_library("cuda")), reason="with a GPU driver, torch is asked for the device")
def test_torch_is_not_imported(folder, line, code, said):
    done = run([sys.executable, "-c", COMMAND, *line.split()], folder)
    assert done.returncode == code and said in done.stdout + done.stderr, done.stderr
    assert "torch imported: False" in done.stdout


def test_a_loss_that_submit_does_not_try_builds_in_silence(caplog):
    losses = [
        LossSettings(margin=margin, m=m) for margin, m in product(MARGINS, (None, -0.1, 0, 0.5, 1, 1.1))
    ]
    assert [build_loss(loss, 10) for loss in filter(is_usual, losses)] and not caplog.records


@pytest.mark.skipif(bool(find_library("cuda")), reason="needs a machine without a GPU")
def test_a_missing_gpu_that_was_asked_for_is_still_refused(folder):
    done = run([sys.executable, "-c", COMMAND, "align", "photos", "x"], folder, CUDA_VISIBLE_DEVICES="0")
    assert done.returncode == 2 and "asks for a GPU" in done.stderr


SIGNALLED = """
import os, signal, sys, time
from svface.launcher.distributed.launch import launch

def work(job):
    can_stop = sys.argv[1] == "later" and not job.should_stop()
    os.kill(os.getpid(), signal.SIGTERM)
    while not (can_stop and job.should_stop()):
        time.sleep(0.01)
    print("Saved", file=sys.stderr)

launch(work, needs_torch=False)
"""


@pytest.mark.parametrize(("when", "code", "said"), [("early", 75, "Stopped while"), ("later", 0, "Saved")])
def test_a_signal_ends_a_lone_job_at_once_until_it_has_something_to_save(tmp_path, when, code, said):
    done = run([sys.executable, "-c", SIGNALLED, when], tmp_path)
    assert done.returncode == code and done.stderr.startswith(said)
