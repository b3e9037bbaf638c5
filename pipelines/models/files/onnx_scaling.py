"""Inferring a foreign ONNX model's input range from what its graph computes before its first layer.

That part of the graph is run on constant images, so it may be built from any operations under any names.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..preprocessing import Preprocessing
from .digest import load_graph
from .session import open_session

if TYPE_CHECKING:
    import onnx

LAYERS = "Conv", "MatMul", "Gemm", "Einsum"  # as parts of names, for their fused and quantised forms
QUANTISERS = "QuantizeLinear", "DynamicQuantizeLinear"
BYTES, UNIT_RANGE, CENTRED = Preprocessing(0.0, 1.0), Preprocessing(0.0, 255.0), Preprocessing()
# Networks work on values of about 1. A graph that divides by more than this, or subtracts it, expects bytes.
LARGE = 16

Feed = Callable[[np.ndarray], dict[str, np.ndarray]]
"""Maps NCHW images to the graph's input."""


def guess_scaling(path: Path, feed: Feed, shape: tuple[int, ...]) -> tuple[Preprocessing, str]:
    """Return the likely preprocessing, and a reason that can follow "because". `shape` is a valid batch's."""

    def constant(*colour: float) -> dict[str, np.ndarray]:
        return feed(np.broadcast_to(np.reshape(colour, (-1, 1, 1)), shape))

    try:
        stem = open_session(_stem(path, next(iter(constant(0)))), "cpu")
        grey = {x: stem.run(None, constant(x))[0].astype(float) for x in (0, 0.5, 1, 127.5, 255)}
        red = stem.run(None, constant(255, 0, 0))[0] - grey[0]
    except Exception:  # neither library's errors share a narrower base
        return CENTRED, "its first operations cannot be examined, and insightface's models take that"
    # Not np.median, which imports numpy.ma, and so takes longer than all of this.
    medians = {x: float(np.sort(values, None)[values.size // 2]) for x, values in grey.items()}
    scaling, reason = _infer_preprocessing(medians)
    # Whether that takes OpenCV's order to an RGB network or the other way round, no graph shows.
    reverses = red.ndim == 4 and red.shape[1] == 3 and red[:, 2].any() and not red[:, 0].any()
    return scaling, reason + ". The graph reverses the channels, so it may well want --bgr" * bool(reverses)


def _infer_preprocessing(grey: dict[float, float]) -> tuple[Preprocessing, str]:
    """Infer the preprocessing from the value that the graph computes for each grey level."""

    def line(white: float) -> tuple[float, float]:
        """Return the zero and the unit of (x - zero) / unit, if the graph does that from 0 to `white`."""
        low, middle, high = grey[0], grey[white / 2], grey[white]
        if not abs(middle - (low + high) / 2) < 0.1 * abs(high - low):
            return np.nan, np.nan
        return -low * white / (high - low) + 0.0, white / (high - low)

    zero, unit = line(255)
    if zero >= LARGE or abs(unit) >= LARGE:
        return BYTES, f"its graph itself computes about (x - {zero:.4g}) / {unit:.4g}"
    zero, unit = line(1)
    if 0.25 < zero < 0.75 or abs(unit) < 1 / 200:
        return (
            UNIT_RANGE,
            f"its graph then computes about (x - {zero:.4g}) / {unit:.4g}, which suits 0 to 1",
        )
    return CENTRED, "its graph shows no scaling of its own, and insightface's models take that"


def _stem(path: Path, input_name: str) -> bytes:
    """Return the model up to the tensor in which the image reaches its first layer."""
    model = load_graph(path)
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    graph, nodes, image, last = model.graph, list["onnx.NodeProto"](), {input_name}, input_name
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if taken := [name for name in node.input if name in image]:
            if _is_layer(node, stored):
                last = taken[0]
                break
            image.update(node.output)
            last = node.output[0]
        nodes.append(node)
    # Quantised values no longer have the scale that the layer works in.
    last = next((node.input[0] for node in nodes if node.op_type in QUANTISERS and last in node.output), last)
    constants = [stored[name] for name in {name for node in nodes for name in node.input} & stored.keys()]
    for tensor in constants:
        if tensor.data_location == tensor.EXTERNAL:
            from onnx.external_data_helper import load_external_data_for_tensor

            load_external_data_for_tensor(tensor, str(path.absolute().parent))
    inputs = [entry for entry in graph.input if entry.name == input_name]
    stem = type(graph)(name="stem", node=nodes, input=inputs, initializer=constants)
    stem.node.add(op_type="Identity", input=[last], output=[stem.output.add(name="svface.stem").name])
    version = max(model.ir_version, 4)  # before that, every constant had to be an input too
    return type(model)(graph=stem, opset_import=model.opset_import, ir_version=version).SerializeToString()


def _is_layer(node: "onnx.NodeProto", stored: "dict[str, onnx.TensorProto]") -> bool:
    """Return whether a node is a layer, and not a convolution that only scales a pixel's three values."""
    weights = [list(stored[name].dims) for name in node.input[1:2] if name in stored]
    return any(kind in node.op_type for kind in LAYERS) and weights not in ([[3, 1, 1, 1]], [[3, 3, 1, 1]])
