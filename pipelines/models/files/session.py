"""Opening onnxruntime sessions, with logging off and with as many threads as torch may use."""

import logging
import os
from pathlib import Path

import onnxruntime

from ...runtime.errors import InputError
from ...runtime.hardware.device import AnyDevice, choose_device, cpu_threads

log = logging.getLogger(__name__)

CUDA = "CUDAExecutionProvider"
MAX_ONNX_BYTES = 2 << 30  # protobuf's limit. Larger weights lie in a file of their own


def is_onnx(model: Path) -> bool:
    return model.suffix.lower() == ".onnx" and os.path.isfile(model)  # noqa: PTH113 (Path's can raise)


def require_onnx_size(model: Path) -> None:
    """Refuse a file that no parser takes, before one has read all of it to find that out."""
    if is_onnx(model) and model.stat().st_size >= MAX_ONNX_BYTES:
        raise InputError(f"{model}: is over ONNX's limit of 2 GiB for one file. Copy or export it again.")


def open_session(
    model: Path | bytes, device: "AnyDevice | str", threads: int | None = None, name: object = None
) -> onnxruntime.InferenceSession:
    """Open a model on `device` if onnxruntime supports that, and otherwise on the CPU with a warning."""
    name = name or ("An ONNX model" if isinstance(model, bytes) else model)
    if isinstance(model, Path):
        require_onnx_size(model)
    device, options = choose_device(device), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or cpu_threads()
    options.log_severity_level = 4  # errors still arrive as exceptions
    providers: list[object] = ["CPUExecutionProvider"]
    if device.type == "cuda" and CUDA in onnxruntime.get_available_providers():
        # By default it would time every cuDNN algorithm anew for each size of photo.
        cuda = {"device_id": device.number or 0, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, (CUDA, cuda))
    try:
        session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise InputError(f"{name}: cannot be opened as ONNX ({error}). Copy or export it again.") from error
    if device.type == "cuda" and CUDA not in session.get_providers():
        _warn_of_idle_gpu(name)
    return session


def _warn_of_idle_gpu(name: object) -> None:
    if CUDA in onnxruntime.get_available_providers():
        cause = "onnxruntime-gpu cannot load its CUDA libraries. Install its build for torch's CUDA version"
    else:
        cause = "this onnxruntime has no CUDA. Replace it with onnxruntime-gpu"
    text = "%s runs on the CPU although there is a GPU: %s, or give a run folder or .safetensors file."
    log.warning(text, name, cause)
