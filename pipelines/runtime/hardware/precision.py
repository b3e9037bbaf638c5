"""Chooses the type in which a device multiplies matrices."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def has_bfloat16(device: torch.device) -> bool:
    """Return whether a device has bfloat16 instructions."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return the name of the type that a precision, which may be `auto`, comes to on a device."""
    if precision != "auto":
        return precision
    if has_bfloat16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" else "float32"


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    return getattr(torch, resolve_precision(precision, device))


def is_emulated(precision: str, device: torch.device) -> bool:
    """Return whether a device lacks instructions for a type, which is then slower than float32."""
    if precision == "bfloat16":
        return not has_bfloat16(device)
    return precision == "float16" and device.type != "cuda"


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute in true float32 meanwhile.

    cuDNN convolves in TF32 unless told otherwise, and the caller may be under autocast.
    """
    switches = [torch.backends.cudnn.conv, torch.backends.cuda.matmul] if device.type == "cuda" else []  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
