"""Progressive resizing: smaller crops first."""

from contextlib import suppress
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from support.training import NOISY, Run, assert_identical, configured, run_all
from svface.pipelines.data.loading.loader import resized
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.settings import ModelSettings
from svface.pipelines.runtime.errors import InputError, Stopped

RESIZED = "model.side=48", "resize.sides=[16,32]", "resize.until=0.6"


@dataclass
class Watched(Run):
    """Returns the side that the network got in each step."""

    def __call__(self, job):
        self.sides = []
        super().__call__(job)
        return self.sides

    def meddle(self, task):
        task.network.register_forward_pre_hook(lambda _, inputs: self.sides.append(inputs[0].shape[-1]))


def test_sides_follow_the_schedule_and_a_stopped_run_ends_bit_for_bit_the_same(faces, tmp_path):
    whole, cut, steps = (
        configured(
            faces, tmp_path / name, *NOISY, *RESIZED, "data.loader=dali", "train.optimizer=muon", *more
        )
        for name, *more in (["whole"], ["cut"], ["steps", "resize.until=1000"])
    )
    watched, *stops, _, too_long = run_all(
        2, Watched(whole), Run(cut, stop_at=2), Run(cut, stop_at=4), Run(cut), Watched(steps)
    )
    assert watched.results == [[48, 16, 16, 32, 32, 32, 48, 48, 48, 48]] * 2
    assert all(stop.error(Stopped) for stop in stops)
    assert_identical(whole.out, cut.out)
    assert too_long.value[-2:] == [32, 48]


@pytest.mark.parametrize("name", ["r18", "ir18", "mbf", "vit_t", "attention56", "medium", "small", "tiny"])
def test_every_family_takes_smaller_crops(name):
    with torch.device("meta"):
        network = build_backbone(ModelSettings(name=name, dim=24))
        for side in 64, 90:
            assert network(torch.empty(2, 3, side, side)).shape == (2, 24)


def test_shrinking_is_pillows():
    image = np.random.default_rng(0).random((112, 112), np.float32)
    expected = np.asarray(Image.fromarray(image).resize((64, 64), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(resized(torch.from_numpy(image)[None, None], 64)[0, 0], expected, atol=1e-5)


def test_sides_that_cannot_work_are_refused_before_training(faces, tmp_path):
    with pytest.raises(InputError, match=r"resize\.sides: give only sides below model\.side"):
        configured(faces, tmp_path, "resize.sides=16")
    (outcome,) = run_all(
        1, Run(configured(faces, tmp_path / "run", *RESIZED, "model.name=support.networks:linear"))
    )
    assert "resize.sides: support.networks:linear fails on crops of 16 pixels" in outcome.error(InputError)
    assert not (tmp_path / "run").exists()


class CompiledSides(Run):
    """Returns, for each compilation, the steps that had been taken and the side of its images."""

    def __call__(self, job):
        compiled = []

        def compile_fx(graph, inputs, **_):
            images = next(x for x in inputs if x.ndim == 4 and not x.requires_grad)
            compiled.append((self.task.head.steps, images.shape[-1]))
            return graph

        with mock.patch("torch._inductor.compile_fx.compile_fx", compile_fx), suppress(Stopped):
            super().__call__(job)
        return compiled

    def meddle(self, task):
        self.task = task


def test_every_side_that_is_to_come_is_compiled_before_the_first_step(faces, tmp_path):
    config = configured(faces, tmp_path, *RESIZED, "train.compile=true")
    first, resumed = run_all(1, CompiledSides(config, stop_at=4), CompiledSides(config))
    assert first.value == [(0, 48), (0, 16), (0, 32)] and resumed.value == [(4, 32), (4, 48)]
