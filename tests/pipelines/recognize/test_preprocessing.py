"""A config's preprocessing reaches the network in training."""

from contextlib import closing

import pytest
import torch

from support.datasets import encode, picture, write_records
from support.training import configured
from svface.pipelines.recognize.run import open_task
from svface.pipelines.runtime.errors import InputError
from svface.pipelines.runtime.job import Job


def test_training_scales_each_channel_and_then_reverses_them(tmp_path):
    write_records(tmp_path / "set", [(label, encode(picture(0), "PNG")) for label in range(2)])
    keys = "model.side=32", "model.mean=120,110,100", "model.std=[50,60,70]", "model.bgr=true"
    config = configured(tmp_path / "set", tmp_path, *keys, "data.loader=torch", "data.augment.flip=0")
    red, green, blue = torch.from_numpy(picture(0)).float().unbind(2)
    expected = torch.stack([(blue - 100) / 70, (green - 110) / 60, (red - 120) / 50])
    with closing(open_task(config, Job(device=torch.device("cpu"))).batches(2, 0)) as batches:
        torch.testing.assert_close(next(batches).images[0], expected)


@pytest.mark.parametrize("key", ["model.mean=1,2", "model.std=1,0,1", "model.mean=inf", "model.std=null"])
def test_numbers_that_will_not_do_are_refused_by_their_key(key):
    with pytest.raises(InputError, match=f"^{key.partition('=')[0]}: .* will not do. Give"):
        configured("-", "-", key)
