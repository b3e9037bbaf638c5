"""The device and the thread count for inference. torch is imported only on a machine with a GPU driver."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ..errors import InputError
from ..libraries import is_installed

if TYPE_CHECKING:
    import torch


class Device(NamedTuple):
    """The counterpart of `torch.device` for code that also runs without torch."""

    type: str
    number: int | None = None

    def __str__(self) -> str:
        return self.type if self.number is None else f"{self.type}:{self.number}"


AnyDevice: TypeAlias = "Device | torch.device"


def choose_device(device: AnyDevice | str | int | None = None) -> Device:
    """Return the given device, or by default the first GPU if there is one."""
    if device is None:
        return Device("cuda", 0) if _has_gpu() else Device("cpu")
    if isinstance(device, int):
        return Device("cuda", device)
    if not (match := re.fullmatch(r"(cpu|cuda|mps|xpu)(?::(\d+))?", str(device))):
        raise InputError(f"device: {device!r} is not a device. Give cpu, cuda or cuda:N.")
    return Device(match[1], int(match[2]) if match[2] else None)


def cpu_threads() -> int:
    """Return torch's thread count if it is loaded, or else OMP_NUM_THREADS or the usable physical cores."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    if usable_cores() == 1:
        return 1
    import psutil

    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_gpu() -> bool:
    if not sys.modules.get("torch"):
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return False
    if is_installed("torch"):
        import torch

        return torch.cuda.is_available()
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()
