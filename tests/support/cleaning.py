"""Generated people whom a model without weights tells apart, to be mislabelled on purpose."""

import csv

import numpy as np
from onnx import TensorProto, helper, save

from support.datasets import encode

CELLS, SIDE = 14, 112


def pooling_model(path):
    """Its embedding is the picture at 14 x 14."""
    nodes = [
        helper.make_node("AveragePool", ["x"], ["cells"], kernel_shape=[8, 8], strides=[8, 8]),
        helper.make_node("Flatten", ["cells"], ["y"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", *shape])]
        for name, shape in (("x", [3, SIDE, SIDE]), ("y", [3 * CELLS**2]))
    ]
    graph = helper.make_graph(nodes, "pooling", *ends)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def pattern(*seed):
    return np.random.default_rng(seed).normal(size=(CELLS, CELLS, 3))


def face(person, shot, noise=0.7, quality=90):
    """Two shots of one person have a cosine of 1 / (1 + noise²)."""
    own = pattern(person) if isinstance(person, int) else person
    cells = (own + noise * pattern(shot, int(abs(own).sum() * 1000), 1)) / np.hypot(1, noise)
    return encode(
        (127.5 + 40 * cells).clip(0, 255).astype(np.uint8).repeat(8, 0).repeat(8, 1), quality=quality
    )


def people(count=30, shots=5, **options):
    return {
        f"p{person:02}/{shot}.jpg": face(person, shot, **options)
        for person in range(count)
        for shot in range(shots)
    }


def write_files(folder, files):
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(file)
    return folder


def decided(out):
    with (out / "decisions.csv").open(newline="", encoding="utf-8") as file:
        return {
            row["image"]: (row["action"], row["new_identity"], row["reason"]) for row in csv.DictReader(file)
        }
