"""The shipped graph, filled with a file's weights, computes what the torch network does."""

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open

from support.photos import scene
from svface.pipelines.detect.compact_graph import graph_with_weights
from svface.pipelines.detect.files import SHIPPED
from svface.pipelines.detect.onnx_backend import open_onnx
from svface.pipelines.detect.opening import open_detector
from svface.pipelines.detect.torch_backend import TorchProposer
from svface.pipelines.detect.weights import load_network
from svface.pipelines.runtime.errors import InputError

pytestmark = pytest.mark.quick
CPU = torch.device("cpu")


def test_every_anchor_agrees_with_torch():
    """If this fails after a change to the network, run scripts/detector-graph."""
    images = np.stack([scene((70, 60, 0.8), height=128, seed=seed)[0] for seed in range(2)])
    actual = open_onnx(graph_with_weights(SHIPPED), "default", CPU)(images, 0.0)
    expected = TorchProposer(load_network("default")[0], CPU)(images, 0.0)
    for ours, torchs in zip(actual, expected, strict=True):
        assert torchs.scores.max() > 0.5
        np.testing.assert_allclose(ours.scores, torchs.scores, atol=1e-4)
        np.testing.assert_allclose(ours.boxes, torchs.boxes, atol=1e-2)
        np.testing.assert_allclose(ours.landmarks, torchs.landmarks, atol=1e-2)


@pytest.mark.parametrize("change", [{"heads.0.bias": torch.zeros(3)}, {}])
def test_weights_of_another_shape_or_missing_ones_are_refused(tmp_path, change):
    state = safetensors.torch.load_file(SHIPPED)
    del state["heads.0.bias"]
    with safe_open(SHIPPED, "pt") as file:
        safetensors.torch.save_file(state | change, tmp_path / "d.safetensors", file.metadata())
    with pytest.raises(InputError, match=r"d\.safetensors: .*detector"):
        open_detector(tmp_path / "d.safetensors", "cpu")
