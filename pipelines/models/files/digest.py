"""The metadata of a model file, and a digest of its weights that the metadata does not change."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from safetensors import SafetensorError, safe_open

from ...runtime.errors import InputError
from .session import is_onnx, require_onnx_size

if TYPE_CHECKING:
    import onnx


def read_metadata(file: Path) -> dict[str, str]:
    with _reading(file):
        if is_onnx(file):
            return {entry.key: entry.value for entry in load_graph(file).metadata_props}
        with safe_open(file, "numpy") as opened:
            return opened.metadata() or {}


def weights_digest(file: Path) -> str:
    """Return the SHA-256 of a model's weights.

    Thresholds and checkpoints store it, so the way it is computed must never change.
    """
    with _reading(file):
        if is_onnx(file):
            graph = load_graph(file).graph
            digest = hashlib.sha256(graph.SerializeToString(deterministic=True))
            entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
            for name in sorted({entry.value for entry in entries if entry.key == "location"}):
                with (file.parent / name).open("rb") as weights:
                    hashlib.file_digest(weights, lambda: digest)
            return digest.hexdigest()
        digest = hashlib.sha256()
        with file.open("rb") as opened:
            if file.suffix.lower() == ".safetensors":
                read_metadata(file)  # the library validates the header
                layout = {
                    name: entry for name, entry in read_header(opened).items() if name != "__metadata__"
                }
                digest.update(json.dumps(layout, sort_keys=True).encode())
            return hashlib.file_digest(opened, lambda: digest).hexdigest()


def read_header(safetensors: BinaryIO) -> dict[str, Any]:
    return json.loads(safetensors.read(int.from_bytes(safetensors.read(8), "little")))


def load_graph(file: Path) -> onnx.ModelProto:
    """Load an ONNX file without any weights that lie in other files."""
    require_onnx_size(file)
    return _model_message().FromString(file.read_bytes())


@cache
def _model_message() -> type[onnx.ModelProto]:
    """Return `onnx.ModelProto` from its own module, since all of onnx takes three times as long to import."""
    spec = PathFinder.find_spec("onnx_ml_pb2", cast(ModuleSpec, find_spec("onnx")).submodule_search_locations)
    assert spec and spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module.ModelProto


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, DecodeError, SafetensorError) as error:
        raise InputError(f"{file}: cannot be read as a model ({error}). Copy or export it again.") from error
