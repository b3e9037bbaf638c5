"""Copies between the host and a device that do not make the host wait for the device's queue."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    pinned = values.pin_memory() if device.type == "cuda" else values
    return pinned.to(device, non_blocking=True)


def download(values: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy to the host. The function returned waits for that copy, and for no later work."""
    if not values.is_cuda:
        return lambda: values.cpu().numpy()
    pinned = values.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def finish() -> np.ndarray:
        copied.synchronize()
        return pinned.numpy().copy()  # so that the pinned block can be used again

    return finish
