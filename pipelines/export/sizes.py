"""The size of a model's weights, found without loading them."""

import math
from pathlib import Path

from ..models.files.digest import load_graph, read_header, read_metadata
from ..models.files.metadata import VERSION_KEY
from ..models.files.onnx import MOST_IN_ONE_FILE
from ..models.files.session import is_onnx
from ..models.files.weights import locate_weights, read_model
from ..runtime.errors import InputError


def require_reducible(model: Path) -> None:
    """Refuse a model that onnxruntime's converters cannot take."""
    if _float32_bytes(model) > MOST_IN_ONE_FILE:
        raise InputError(f"{model}: is over the limit of 2 GB for --precision. Distil it into a smaller one.")


def onnx_bytes(file: Path) -> int:
    """Return the size of an ONNX file and of the weights beside it; past the limit, of the file alone."""
    if (size := file.stat().st_size) > MOST_IN_ONE_FILE:
        return size
    entries = (entry for tensor in load_graph(file).graph.initializer for entry in tensor.external_data)
    beside = {file.parent / entry.value for entry in entries if entry.key == "location"}
    return size + sum(each.stat().st_size for each in beside if each.is_file())


def _float32_bytes(model: Path) -> int:
    if is_onnx(model):
        return onnx_bytes(model)
    file = locate_weights(model)
    if file.suffix.lower() == ".safetensors" and file.is_file() and VERSION_KEY in read_metadata(file):
        with file.open("rb") as opened:
            return 4 * sum(math.prod(entry.get("shape", [0])) for entry in read_header(opened).values())
    return 4 * sum(tensor.numel() for tensor in read_model(file).state.values())  # they are memory-mapped
