"""The tile kernels in C++, for a CPU. kernels.py says what each one does.

In torch operations a tile crosses the memory bus about twenty times, which on a server's CPU takes nearly as
long as the matrix products. These fuse each kernel into one crossing.
"""

import ctypes
import math
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from . import kernels
from .kernels import Lag, Running, SgdStep, TargetClasses, Tile, Upstream, ring_arguments
from .rounding import MIX_FACTORS, MIX_SHIFTS
from .torch_kernels import MIN_EXPONENT, TorchKernels

ELEMENTS = {torch.float32: "float", torch.bfloat16: "Bfloat16"}
# Not -ffast-math, which would lose NaNs and change how the whole process rounds.
FLAGS = "-std=c++17 -O3 -march=native -fopenmp -fno-trapping-math -fno-math-errno -shared -fPIC"


class BuildError(RuntimeError):
    """The C++ kernels could not be compiled or loaded."""


def worth_building(batch: int, rows: int, dim: int) -> bool:
    """Return whether a head is large enough to win back the second that the compiler takes."""
    return batch * rows * dim >= 1 << 25


class CppKernels(TorchKernels):
    """Kernels for tiles of `dtype` and tables of `state_dtype`. AdamW's arithmetic stays in torch."""

    def __init__(self, dtype: torch.dtype, state_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(torch.device("cpu"))
        self._library = _build(ELEMENTS[dtype], ELEMENTS[state_dtype])

    def gather(self, weight: Tensor, lag: Lag | None, tile: Tile, out: Tensor) -> None:
        rows = _rows_struct(weight, lag.momentum if lag else None, lag, tile)
        self._call("gather", rows, *_bfloat16_or_float32(out))

    def exponentiate(
        self, logits: Tensor, tile: Tile, targets: TargetClasses, running: Running
    ) -> tuple[Tensor, Tensor]:
        target_slots, target_logit, boost, ceiling = targets
        rescale = torch.empty_like(target_logit)
        self._call(
            "exponentiate", *_logit_arguments(logits, tile), tile.active, target_slots,
            target_logit if boost else None, *map(float, boost or (0, 0)), float(ceiling or math.inf),
            *running, rescale,
        )  # fmt: skip
        return rescale, running.maximum.clone()

    def apply_upstream(self, grads: Tensor, shift: Tensor, tile: Tile, up: Upstream, out: Tensor) -> None:
        self._call("apply_upstream", *_logit_arguments(grads, tile), shift, *up, up.x.shape[1], out)

    def sgd(self, step: SgdStep, tile: Tile, unit_grad: Tensor) -> None:
        rows = _rows_struct(step.weight, step.momentum_buffer, step.lag, tile)
        self._call("sgd", rows, tile.active, *_bfloat16_or_float32(unit_grad), *step.scalars)

    def store_rows(self, table: Tensor, tile: Tile, values: Tensor, key: int) -> None:
        if table.dtype == torch.bfloat16:
            self._call("store_rows", _rows_struct(table, None, None, tile), tile.active, values, key)
        else:
            super().store_rows(table, tile, values, key)

    def _call(self, name: str, *arguments: object) -> None:
        self._library[name](*map(_to_c, (torch.get_num_threads(), *arguments)))


class _Rows(ctypes.Structure):
    """The C++ struct `Rows`, field for field."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "momentum")),
        *((name, ctypes.c_int64) for name in ("dim", "start", "size")),
        *((name, ctypes.c_void_p) for name in ("ids", "last", "ring")),
        ("ring_size", ctypes.c_int64),
    )


def _rows_struct(weight: Tensor, momentum: Tensor | None, lag: Lag | None, tile: Tile) -> object:
    """Return a pointer to the `Rows` that describes a tile of these tables."""
    fields = weight, momentum, weight.shape[1], tile.start, tile.size, tile.ids, *ring_arguments(lag)
    return ctypes.byref(_Rows(*map(_to_c, fields)))


def _bfloat16_or_float32(tensor: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return the arguments (bfloat16, float32) of a kernel that takes either. The other is None."""
    return (None, tensor) if tensor.dtype == torch.float32 else (tensor, None)


def _logit_arguments(logits: Tensor, tile: Tile) -> tuple[object, ...]:
    """Return the arguments that describe a tile's logits: pointer, batch, stride, start and size."""
    return ctypes.c_void_p(logits.data_ptr()), len(logits), logits.stride(0), tile.start, tile.size


def _to_c(value: object) -> object:
    """Convert a tensor, integer or float to the C type that the kernels take."""
    if isinstance(value, Tensor):
        if not value.is_contiguous():
            raise ValueError(f"the head's tensors must be contiguous, not of strides {value.stride()}")
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_float(value) if isinstance(value, float) else value


@cache
def _build(element: str, stored: str) -> ctypes.CDLL:
    """Compile and load the kernels, for tiles and tables of these C++ types.

    Each process does so, because a cached library might be loaded on another kind of CPU.
    """
    constants = {
        "MASKED": kernels.MASKED,
        "MIN_NORM": kernels.MIN_NORM,
        "MIN_FACTOR": kernels.MIN_FACTOR,
        "MIN_EXPONENT": MIN_EXPONENT[torch.float32],
    }
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS.split()]
    command += [f"-DElement={element}", f"-DStored={stored}"]
    command += [f"-DMIX_SHIFT_{n}={shift}" for n, shift in enumerate(MIX_SHIFTS)]
    command += [f"-DMIX_FACTOR_{n}={factor}u" for n, factor in enumerate(MIX_FACTORS)]
    command += [f"-D{name}={value}f" for name, value in constants.items()]
    if platform.machine() == "x86_64":
        command.append("-mprefer-vector-width=512")
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/kernels.so"
            subprocess.run([*command, source, "-o", library], check=True, capture_output=True, text=True)
            return ctypes.CDLL(library)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "").strip().partition("\n")[0] or error
        raise BuildError(f"{command[0]} could not build the head's C++ kernels ({cause})") from error
