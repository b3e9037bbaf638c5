"""released_samples.json is what `observe` gave with release 0.1.0. Never write it again."""

import itertools
import json
import re
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from support.datasets import encode, picture, write_records
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.loading.loader import batches
from svface.pipelines.data.settings import DataSettings, has_dali
from svface.pipelines.runtime.job import Job

EXACT = {"erase": 0.5}
ROUNDED = {"crop": 0.7, "brightness": 0.3, "contrast": 0.3, "saturation": 0.5}


def write_sets(folder):
    files = [encode(picture(number, side=16), "BMP" if number % 7 == 0 else "PNG") for number in range(60)]
    files[3], files[40], files[45] = b"", b"junk", files[45][:200]  # the last has a valid header
    write_records(folder / "rec", [(-1 if at == 9 else at // 2, file) for at, file in enumerate(files[:30])])
    for at, file in enumerate(files[30:]):
        (folder / f"people/{at // 3}").mkdir(parents=True, exist_ok=True)
        (folder / f"people/{at // 3}/{at}.png").write_bytes(file)
    return [folder / "rec", folder / "people"]


def observe(paths, loader, augment):
    """Two batches that the training process reads, and three from the reader's."""
    settings = DataSettings(train=paths, loader=loader, augment=augment)
    stream = batches(
        open_dataset(paths, ["set1:2"]), settings, Job(1, 2, torch.device("cpu")),
        side=16, mean=127.5, std=127.5, seed=5, batch=200, start=1234,
    )  # fmt: skip
    with closing(stream):
        images, labels, broken, _ = zip(*itertools.islice(stream, 5), strict=True)
    pixels = np.rint(torch.cat(images).numpy() * 127.5 + 127.5).astype(np.uint8)
    return {
        "labels": " ".join(map(str, torch.cat(labels).tolist())),
        "broken": [" ".join(re.search(r"key \d+|\d+\.png", text)[0] for text in each) for each in broken],
        "crc32": zlib.crc32(pixels.tobytes()),
        "corners": pixels[::10, 0, :4, :4].mean(axis=(1, 2)).round(1).tolist(),
    }


@pytest.mark.parametrize("loader", ["dali", "torch"] if has_dali() else ["torch"])
def test_samples_order_pixels_and_replacements_are_as_released(tmp_path, loader):
    stored = json.loads(Path(__file__).with_name("released_samples.json").read_text())
    exact, rounded = (observe(write_sets(tmp_path), loader, augment) for augment in (EXACT, ROUNDED))
    for found in exact, rounded:
        assert (found["labels"], found["broken"]) == (stored["labels"], stored["broken"])
    assert exact["crc32"] == stored["crc32"]
    np.testing.assert_allclose(rounded["corners"], stored["corners"][loader], atol=0.3)  # CPUs round apart
