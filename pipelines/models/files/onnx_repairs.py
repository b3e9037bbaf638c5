"""Repairs, in memory, of ONNX files that old exporters wrote wrongly."""

from pathlib import Path

from .digest import load_graph


def with_spatial_batch_norm(path: Path) -> bytes | None:
    """Return the model with `spatial=1` in its BatchNorm nodes, or None if none needs that.

    MXNet wrote `spatial=0` for the usual BatchNorm, whose parameters are vectors over the channels.
    """
    model = load_graph(path)
    vectors = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 1}
    nodes = (node for node in model.graph.node if node.op_type == "BatchNormalization")
    wrong = [
        attribute
        for node in nodes
        for attribute in node.attribute
        if attribute.name == "spatial" and not attribute.i and node.input[1] in vectors
    ]
    for attribute in wrong:
        attribute.i = 1
    return model.SerializeToString() if wrong else None
