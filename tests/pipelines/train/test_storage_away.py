"""Outages of what a run needs beside its training images."""

import itertools
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.datasets import people_folder
from support.training import CPU, Run, assert_identical, checkpoints, configured, run_all
from svface.pipelines.checkpoints import writer
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.recognize import run
from svface.pipelines.recognize.run import open_task, train_faces
from svface.pipelines.runtime import outages
from svface.pipelines.runtime.errors import InputError, Outage
from svface.pipelines.runtime.job import Job

SETTINGS = "train.steps=6", "checkpoint.every=2", "log.validate_every=3"


def take_away(folder, briefly=True):
    """If `briefly`, it is back as soon as svface says that it waits."""
    hidden = folder.rename(folder.with_name(f"{folder.name} away"))

    def bring_back(record):
        outages.log.removeFilter(bring_back)
        with suppress(FileNotFoundError):  # another thread was quicker
            hidden.rename(folder)
        return True

    if briefly:
        outages.log.addFilter(bring_back)


@dataclass
class InAnOutage(Run):
    """A folder goes away in the third step, briefly or for good."""

    folder: Path = Path()
    briefly: bool = False

    def meddle(self, task):
        loss, calls = task.loss, itertools.count(1)

        def counted(*arguments):
            if next(calls) == 3 and self.job.is_main:
                take_away(self.folder, self.briefly)
            return loss(*arguments)

        task.loss = counted


@dataclass
class OutageInASave(Run):
    """The run folder goes away just before the first file of the first checkpoint."""

    def __call__(self, job):
        write_part, calls = writer.write_part, itertools.count()

        def interrupted(*arguments):
            if not next(calls) and job.is_main:
                take_away(self.config.out)
            return write_part(*arguments)

        writer.write_part = interrupted
        try:
            return super().__call__(job)
        finally:
            writer.write_part = write_part


def test_a_run_waits_for_its_folder_and_never_makes_it_again(faces, tmp_path):
    whole, logging, saving = (configured(faces, tmp_path / name, *SETTINGS) for name in "abc")
    lost = configured(faces, tmp_path / "lost", *SETTINGS, "data.outage_seconds=0")
    *outlasted, ended = run_all(
        2,
        Run(whole),
        InAnOutage(logging, None, logging.out, briefly=True),
        OutageInASave(saving),
        InAnOutage(lost, None, lost.out),
    )
    for config, outcome in zip((logging, saving), outlasted[1:], strict=True):
        assert outcome.value.step == 6 and "cannot be written now" in outcome.log
        assert_identical(config.out, whole.out)
    assert "Step 3 is not saved" in ended.error(Outage) and not lost.out.exists()


def test_a_requeued_run_waits_for_its_folder_and_does_not_start_afresh(faces, tmp_path, monkeypatch):
    def train(name, seconds):
        overrides = "train.steps=2", f"data.outage_seconds={seconds}"
        return train_faces(configured(faces, tmp_path / name, *overrides), Job(device=CPU))

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train("run", 0)  # a later stage of the user's script, which had not begun
    saved = (tmp_path / "run/metrics.jsonl").read_bytes()
    take_away(tmp_path / "run")
    train("run", 60)
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == saved and not (tmp_path / "run away").exists()
    take_away(tmp_path / "run", briefly=False)
    with pytest.raises(Outage, match="run: is missing or empty"):
        train("run", 0)
    assert not (tmp_path / "run").exists()


def test_the_export_starts_again_after_an_outage(faces, tmp_path, monkeypatch):
    config, hidden = configured(faces, tmp_path / "run", "train.steps=2"), tmp_path / "away"
    export_onnx, calls = run.export_onnx, itertools.count()

    def interrupted(*arguments):
        if not next(calls):
            config.out.rename(hidden)
            outages.log.addFilter(mount_again)
        export_onnx(*arguments)

    def mount_again(record):
        outages.log.removeFilter(mount_again)
        shutil.rmtree(config.out, ignore_errors=True)
        hidden.rename(config.out)
        return True

    monkeypatch.setattr(run, "export_onnx", interrupted)
    trained = train_faces(config, Job(device=CPU))
    assert trained.onnx.exists() and (config.out / "report.html").exists() and checkpoints(config.out) == [2]


def test_validation_images_that_are_away_are_an_outage_also_at_a_resume(faces, tmp_path):
    val = people_folder(tmp_path / "val", side=16)
    first, second, third = (path.relative_to(val) for path in sorted(val.glob("*/*"))[1:4])
    pairs = tmp_path / "pairs.txt"
    pairs.write_text(f"val/{first} val/{second} 1\nval/{first} val/{third} 0\n" * 10)

    def config(out, seconds):
        overrides = f"data.val={pairs}", f"data.outage_seconds={seconds}"
        return configured(faces, tmp_path / out, *SETTINGS, *overrides)

    outlasted, ended, resumed, new = run_all(
        1,
        InAnOutage(config("short", 60), None, val, briefly=True),
        InAnOutage(config("long", 0), None, val),
        Run(config("long", 0)),
        Run(config("new", 0)),
    )
    assert outlasted.value.step == 6
    assert "saved at step 3" in ended.error(Outage) and checkpoints(tmp_path / "long")[-1] == 3
    assert "take pairs.txt out of data.val" in resumed.error(Outage)
    assert "3 of 3 images cannot be read" in new.error(InputError)
    pairs.unlink()
    with pytest.raises(Outage, match=r"pairs\.txt: cannot be read now"):
        open_task(config("long", 0), Job(device=CPU))


@pytest.mark.quick
def test_centres_from_means_wait_for_the_images(tmp_path):
    data, model = people_folder(tmp_path / "set"), tmp_path / "model.safetensors"
    config = configured(data, tmp_path / "run", f"init.model={model}", "init.centers=mean")
    save_model(build_backbone(config.model), config.model, model)
    undisturbed, task = (open_task(config, Job(device=CPU)) for _ in range(2))
    undisturbed.begin()
    take_away(data)
    task.begin()
    assert task.head.weight.equal(undisturbed.head.weight)
