"""Detectors that an earlier release saved. Their weights repeat a short pattern, so they pack small."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from svface.pipelines.detect.weights import load_network


@pytest.mark.quick
@pytest.mark.parametrize("name", ["compact", "faceboxes", "landmarks"])
def test_format_1_gives_the_outputs_that_it_gave(tmp_path, name):
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        archive.extractall(tmp_path)
    stored = np.load(tmp_path / f"{name}.npz")
    with torch.no_grad():
        outputs = load_network(tmp_path / f"{name}.safetensors")[0](torch.from_numpy(stored["images"]))
    np.testing.assert_allclose(outputs, stored["outputs"], rtol=1e-3, atol=1e-4)
