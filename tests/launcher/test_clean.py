"""`svface clean` as a user runs it."""

import pytest

from support.cleaning import face, people, pooling_model, write_files
from support.processes import BIN, Running, run
from svface.launcher.cli.clean import DECISIONS
from svface.pipelines.prepare.clean.decisions import Kind
from svface.pipelines.prepare.clean.options import CleanOptions
from svface.pipelines.prepare.clean.run import clean


@pytest.mark.skipif(not (BIN / "mpirun").exists(), reason="needs mpirun: install the dev extra")
def test_a_killed_cleaning_is_finished_under_another_launcher(tmp_path):
    pooling_model(tmp_path / "model.onnx")
    write_files(tmp_path / "data", people(200, 6) | {"p00/x.jpg": face(1, 9), "p02/x.jpg": face(999, 0)})
    command = "svface", "clean", "model.onnx", "data", "--no-flip"
    with Running([*command, "out"], tmp_path) as job:
        job.wait_until(lambda: any(tmp_path.glob("out/.cleaning/embeddings/images/0*.npy")))
        job.process.kill()
    assert not (tmp_path / "out/train.rec").exists()

    done = run(["mpirun", "-n", 2, *command, "out"], tmp_path)
    assert done.returncode == 0, done.stderr
    assert "1 moved to another label" in done.stdout and "1,201 images of 200 identities" in done.stdout
    clean(CleanOptions(tmp_path / "model.onnx", tmp_path / "data", tmp_path / "alone", flip=False))
    for name in "decisions.csv", "train.rec":
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


def test_the_summary_counts_every_kind_of_decision():
    assert set(DECISIONS) == {kind.name.lower() for kind in Kind if kind}
