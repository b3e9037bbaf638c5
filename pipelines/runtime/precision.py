"""Which type a device should multiply matrices in."""

import torch


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for it. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    narrow = has_bfloat16(device) if precision == "auto" else precision == "bfloat16"
    return torch.bfloat16 if narrow else torch.float32
