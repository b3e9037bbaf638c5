"""The compact detector as an ONNX model, made from its safetensors file without torch.

The package ships the network's graph with no weights: each is an input, named as in the state dict.
`scripts/detector-graph` writes that graph again after a change to the network.
"""

from pathlib import Path

from safetensors import safe_open

from ..models.files.digest import load_graph
from .files import reading_weights
from .networks.architecture import Architecture

GRAPH = Path(__file__).with_name("compact_graph.onnx")
ARCHITECTURE = Architecture(name="compact")
WEIGHT_PREFIX = "network."


def graph_with_weights(weights: Path) -> bytes:
    """Return the shipped graph as a serialised model, with the weights of a safetensors file."""
    model = load_graph(GRAPH)
    with reading_weights(weights), safe_open(weights, "numpy") as file:
        for entry in model.graph.input[1:]:
            value = file.get_tensor(entry.name.removeprefix(WEIGHT_PREFIX)).astype("<f4")
            if value.shape != tuple(axis.dim_value for axis in entry.type.tensor_type.shape.dim):
                raise RuntimeError(f"{entry.name} has the shape {value.shape}")
            tensor = model.graph.initializer.add(name=entry.name, dims=value.shape, raw_data=value.tobytes())
            tensor.data_type = tensor.FLOAT
    del model.graph.input[1:]
    return model.SerializeToString()
