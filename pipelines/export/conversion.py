"""A float32 ONNX graph in float16 or int8, by onnxruntime's tools. Inputs and outputs keep their types."""

import logging
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

PER_CHANNEL_OPSET = 13
# BatchNorm and PReLU stay in float32: onnxruntime has no int8 kernels for them, and would only round them.
QUANTISED = "Conv Gemm MatMul Add Relu Clip MaxPool GlobalAveragePool Flatten Reshape"

Feed = dict[str, np.ndarray]


class _Crops(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def to_float16(source: Path, folder: Path) -> onnx.ModelProto:
    with _without_root_logging():
        model = OnnxModel(
            convert_float_to_float16(onnx.load(_folded_copy(source, folder)), keep_io_types=True)
        )
    model.topological_sort()  # the casts were put last
    return model.model


def to_int8(source: Path, folder: Path, feeds: Iterable[Feed], seven_bits: bool) -> onnx.ModelProto:
    """Quantise a model statically in the QDQ format, with a scale for each output channel of the weights."""
    with _without_root_logging():
        quantization.quantize_static(
            _folded_copy(source, folder),
            folder / "int8.onnx",
            _Crops(feeds),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=QUANTISED.split(),
            per_channel=True,
            reduce_range=seven_bits,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
    return onnx.load(folder / "int8.onnx")


def saturates_in_int8() -> bool:
    """Return whether this CPU overflows on 8-bit weights.

    Without VNNI, x86 adds pairs of 8-bit products in 16 bits, which only 7-bit weights cannot overflow.
    """
    flags = Path("/proc/cpuinfo")
    return platform.machine() == "x86_64" and not (flags.exists() and "vnni" in flags.read_text())


def _folded_copy(source: Path, folder: Path) -> Path:
    """Write a copy with BatchNorm folded into the convolutions and every tensor's shape inferred."""
    model = onnx.load(source)
    stored = {tensor.name for tensor in model.graph.initializer}
    for entry in [entry for entry in model.graph.input if entry.name in stored]:
        model.graph.input.remove(entry)  # older exporters list weights as inputs, and those are never folded
    model.ir_version = max(model.ir_version, 7)
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    onnx.save(model, folder / "upgraded.onnx")
    quantization.quant_pre_process(
        folder / "upgraded.onnx", folder / "prepared.onnx", skip_symbolic_shape=True
    )
    return folder / "prepared.onnx"


@contextmanager
def _without_root_logging() -> Iterator[None]:
    """Keep onnxruntime's tools from setting up logging.

    The tools log to the root logger, which would gain a handler and repeat every later message.
    """
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
