"""A small trained-looking model and a set of pairs, for tests of what happens after training."""

import pickle

import numpy as np
import onnx
import torch
from onnx import helper

from support.datasets import encode, picture
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.files.thresholds import MeasuredOn, Threshold, Thresholds
from svface.pipelines.models.files.weights import read_model
from svface.pipelines.models.settings import ModelSettings

COUNTS = {"people": 50, "images": 200, "genuine_pairs": 300, "impostor_pairs": 19_600}
THRESHOLDS = Thresholds(
    points=[Threshold(far=1e-4, cosine=0.41, tar=0.9), Threshold(far=1e-2, cosine=0.23, tar=0.99)],
    measured_on=MeasuredOn(data="staff", preprocessing="RGB", flip=True, detector="default", **COUNTS),
)


def settled_model(name="tiny", **overrides):
    """A backbone in training mode whose BatchNorm statistics come from data, and its settings."""
    settings = ModelSettings(**{"name": name, "dim": 16, "side": 32, **overrides})
    torch.manual_seed(0)
    backbone = build_backbone(settings)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.rand(16, 3, settings.side, settings.side) * 2 - 1], backbone)
    return backbone, settings


def load_model(path):
    """The network and the settings of a run or a model file."""
    stored = read_model(path)
    return stored.network(), stored.settings


def pairs_bin(path, pairs=20):
    """Write alternating genuine and impostor pairs in which images repeat; return the pixels and labels."""
    same = [pair % 2 == 0 for pair in range(pairs)]
    shots = [[(pair // 2, 0), (pair // 2 + pair % 2, 1)] for pair in range(pairs)]
    pixels = [picture(*shot) for pair in shots for shot in pair]
    path.write_bytes(pickle.dumps(([encode(image, "PNG") for image in pixels], same)))
    return pixels, same


def pooling_model(path, seed=0, dim=32, side=32):
    """A foreign ONNX file that tells `picture`'s people apart. Returns its unit embeddings, by NumPy."""
    weights = np.random.default_rng(seed).normal(size=(48, dim)).astype(np.float32)
    nodes = [
        helper.make_node("AveragePool", ["x"], ["a"], kernel_shape=[side // 4] * 2, strides=[side // 4] * 2),
        helper.make_node("Flatten", ["a"], ["b"]),
        helper.make_node("MatMul", ["b", "w"], ["y"]),
    ]
    shapes = {"x": ["n", 3, side, side], "y": ["n", dim]}
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shapes[name])] for name in "xy")
    graph = helper.make_graph(nodes, "pooling", *ends, [onnx.numpy_helper.from_array(weights, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7), path)

    def embed(crops):
        cells = (np.stack(crops) / 127.5 - 1).reshape(-1, 4, side // 4, 4, side // 4, 3).mean((2, 4))
        rows = cells.transpose(0, 3, 1, 2).reshape(-1, 48) @ weights
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    return embed
