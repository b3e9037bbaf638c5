import itertools
from dataclasses import dataclass

import pytest
import torch

from support.photos import labelled_photos
from support.training import CPU, metrics, run_all
from svface.pipelines.detect.choice import DetectorChoice
from svface.pipelines.detect.export import export_detector
from svface.pipelines.detect.opening import open_detector
from svface.pipelines.detect.training.config import BoxLossName, DetectorConfig
from svface.pipelines.detect.training.run import train_detector
from svface.pipelines.detect.training.task import DetectorTask, open_photos
from svface.pipelines.detect.weights import load_network
from svface.pipelines.evaluate.detection import score_detector
from svface.pipelines.runtime.config import load_config, presets
from svface.pipelines.runtime.errors import InputError, Outage, Stopped
from svface.pipelines.runtime.job import Job

SMALL = "data.crop=64", "data.holdout=0.25", "train.batch=8", "train.warmup=2", "train.precision=float32"


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return labelled_photos(tmp_path_factory.mktemp("photos"), 40)


def configured(labels, out, *overrides, preset="compact"):
    return load_config(DetectorConfig, preset, [f"data.train={labels}", f"out={out}", *SMALL, *overrides])


@dataclass
class Run:
    config: DetectorConfig
    stop_at: int | None = None

    def __call__(self, job):
        asked = itertools.count(1)
        return train_detector(
            self.config, Job(job.rank, job.world_size, CPU, lambda: next(asked) == self.stop_at)
        )


def test_all_three_networks_learn_and_work_as_detectors(labels, tmp_path):
    budgets = {
        "compact": ["train.steps=100"],
        "faceboxes": ["train.steps=160", "train.batch=16"],  # 21 anchors a cell take longer to tell apart
        "landmarks": ["train.steps=150"],
    }
    assert budgets.keys() == presets("detectors").keys()
    runs = [
        Run(configured(labels, tmp_path / name, "data.crop=96", *budget, preset=name))
        for name, budget in budgets.items()
    ]
    compact, faceboxes, landmarks = (outcome.value.val for outcome in run_all(1, *runs))
    # On ten photos, a change of rounding alone moves the AP of FaceBoxes by several hundredths.
    assert compact["held_out_ap"] > 0.7 and faceboxes["held_out_ap"] > 0.25
    assert landmarks["held_out_landmarks"] > 0.93

    both = DetectorChoice(tmp_path / "faceboxes", tmp_path / "landmarks")
    assert score_detector(both, labels).landmarks.median < 0.3
    with pytest.raises(InputError, match=r"finds no landmarks.*--landmark-cnn"):
        open_detector(DetectorChoice(tmp_path / "faceboxes"), landmarks=True)
    with pytest.raises(InputError, match="is a landmark CNN"):
        open_detector(DetectorChoice(tmp_path / "landmarks"))
    with pytest.raises(InputError, match="can hold only the compact one"):
        export_detector(tmp_path / "faceboxes", tmp_path / "faceboxes.onnx")


def test_a_stopped_run_ends_as_an_undisturbed_one(labels, tmp_path):
    whole, interrupted = (
        configured(labels, tmp_path / name, "train.steps=6", "log.every=1") for name in "ab"
    )
    changed = configured(labels, tmp_path / "b", "train.steps=6", "loss.box=giou")
    _, stopped, refused, _ = run_all(2, Run(whole), Run(interrupted, 3), Run(changed), Run(interrupted))
    assert "step 3 of 6" in stopped.error(Stopped) and "loss.box was ciou" in refused.error(InputError)
    weights = [load_network(config.out)[0].state_dict() for config in (whole, interrupted)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    torch.testing.assert_close(load_network(whole.out / "best")[0].state_dict(), weights[0], rtol=0, atol=0)
    assert metrics(whole.out) == metrics(interrupted.out)
    assert all(line.keys() >= {"iou", "giou", "diou", "ciou", "alpha"} for line in metrics(whole.out))


def test_a_run_can_start_from_the_shipped_weights(labels, tmp_path):
    config = configured(labels, tmp_path / "a", "model.init=default", "train.steps=1", "train.lr=0")
    wrong = configured(labels, tmp_path / "b", "model.init=default", preset="faceboxes")
    done, refused = run_all(1, Run(config), Run(wrong))
    assert torch.equal(*(load_network(name)[0].heads[0].weight for name in (done.value.model, "default")))
    assert "model.init: default is a network with" in refused.error(InputError) and not wrong.out.exists()


@pytest.mark.parametrize("loss", BoxLossName.__args__)
@pytest.mark.parametrize("preset", ["compact", "faceboxes"])
def test_every_box_loss_reaches_every_weight_under_autocast(labels, preset, loss):
    if (preset, loss) == ("faceboxes", "dfl"):
        with pytest.raises(InputError, match=r"dfl needs model\.name=compact"):
            configured(labels, "-", f"loss.box={loss}", preset=preset)
        return
    # At 64 FaceBoxes convolves a single cell, and torch's bfloat16 gradient for that is junk on some CPUs.
    config = configured(labels, "-", f"loss.box={loss}", "data.crop=96", preset=preset)
    task = DetectorTask(config, open_photos(config), Job(device=CPU))
    value, measures = task.loss(torch.autocast("cpu", torch.bfloat16)(task.network), next(task.batches(4, 0)))
    value.backward()
    assert measures["box_loss"] > 0 and measures["iou"] > 0
    assert all(weight.grad.isfinite().all() for weight in task.network.parameters())


def test_crops_depend_only_on_their_position(labels):
    config = configured(labels, "-")

    def images(job, size, start):
        return next(DetectorTask(config, open_photos(config), job).batches(size, start)).images

    assert torch.equal(images(Job(device=CPU), 8, 0)[6:], images(Job(1, 2, CPU), 4, 4))


def test_corrupt_photos_are_replaced_and_missing_ones_refused(tmp_path):
    labels = labelled_photos(tmp_path, 8)
    (tmp_path / "images" / "0.jpg").write_text("<html>")
    (outcome,) = run_all(1, Run(configured(labels, tmp_path / "run", "train.steps=3")))
    assert outcome.value.broken and "0.jpg: not a JPEG" in (tmp_path / "run" / "broken.txt").read_text()
    (tmp_path / "images" / "0.jpg").unlink()
    with pytest.raises(InputError, match=r"0\.jpg: no such file, and 1 of the 8 .* data\.images"):
        open_photos(configured(labels, "-"))


@dataclass
class InAnOutage:
    """The photos go away in the second step."""

    config: DetectorConfig

    def __call__(self, job):
        asked, images = itertools.count(1), self.config.data.train[0].with_name("images")

        def should_stop():
            if next(asked) == 2 and job.is_main:
                images.rename(images.with_name("away"))
            return False

        try:
            train_detector(self.config, Job(device=CPU, should_stop=should_stop))
        finally:
            job.on_main(lambda: images.with_name("away").rename(images))


def test_an_outage_saves_and_replaces_no_photo(tmp_path):
    labels = labelled_photos(tmp_path, 8)
    settings = "train.steps=12", "log.every=1", "data.cache_mb=0", "data.outage_seconds=0.3"
    whole, cut = (configured(labels, tmp_path / name, *settings) for name in ("whole", "cut"))
    _, stopped, resumed = run_all(2, Run(whole), InAnOutage(cut), Run(cut))
    assert "saved at step" in stopped.error(Outage) and "Resuming" in resumed.log
    assert resumed.value.broken == 0 and metrics(cut.out) == metrics(whole.out)
    for file in tmp_path / "images" / "0.jpg", labels:
        file.unlink()
        with pytest.raises(Outage, match=f"{file.name}: cannot be read now"):
            open_photos(cut)


def test_patience_needs_held_out_photos(labels):
    assert len(open_photos(configured(labels, "run", "train.patience=2")).held_out["held_out"]) == 10
    for holdout in 0, 0.02:  # of 40 photos
        with pytest.raises(InputError, match="no photo is held out"):
            open_photos(configured(labels, "run", "train.patience=2", f"data.holdout={holdout}"))
