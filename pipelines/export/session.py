"""onnxruntime, kept quiet and to the threads that torch may use."""

import os
from pathlib import Path

import onnxruntime
import torch


def is_onnx(model: Path) -> bool:
    return model.suffix.lower() == ".onnx" and os.path.isfile(model)  # noqa: PTH113 (Path's can raise)


def open_session(
    model: Path | bytes, device: torch.device, threads: int | None = None
) -> onnxruntime.InferenceSession:
    """On `device` where the installed onnxruntime has CUDA, and otherwise on the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = 4  # errors still arrive as exceptions
    providers: list[object] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        # By default it would time every cuDNN algorithm anew for each size of photo.
        cuda = {"device_id": device.index or 0, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, ("CUDAExecutionProvider", cuda))
    return onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
