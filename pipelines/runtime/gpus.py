"""Finds GPUs that a job has but torch cannot use, so that it does not fall back to the CPU in silence."""

import logging
import os
import re
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from .errors import InputError
from .job import Job
from .programs import output_of

log = logging.getLogger(__name__)

DEVICE_FILES = Path("/dev")
HIDING = ("", "-1", "NoDevFiles")  # the last is SLURM's, for a job with no GPU
ON_PURPOSE = "To run on the CPU on purpose, set CUDA_VISIBLE_DEVICES= (empty)."
CUDA_12 = (
    "`pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126`, "
    "and DALI for CUDA 12 as docs/install.md says"
)


class GpuFault(NamedTuple):
    message: str
    """The cause and the remedy."""
    wanted: bool = True
    """False for GPUs that nobody asked for and that torch does not see, so that all else finds the CPU."""


def open_device(local_rank: int) -> torch.device:
    """Make this rank's GPU the current one and return it, or the CPU if there is none or it has a fault."""
    if gpu_fault(local_rank) or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(device := _gpu_of(local_rank))
    return device


def require_gpus(job: Job, *, trains: bool = True) -> Job:
    """Refuse a job whose GPUs torch cannot use.

    All ranks call it. Work that a CPU can finish only warns of GPUs that nobody asked for.
    """

    def check() -> None:
        if fault := fault_of(job):
            if trains or fault.wanted:
                raise InputError(f"{fault.message} {ON_PURPOSE}")
            log.warning("%s This runs on the CPU.", fault.message)

    job.on_all(check)
    return job


def hide_unusable_gpus() -> None:
    """Hide unusable GPUs with a warning, for the demo. The ranks that it starts inherit the choice."""
    if not torch.cuda.is_available() and (fault := gpu_fault(0)):
        log.warning("%s This runs on the CPU.", fault.message)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        gpu_fault.cache_clear()


def fault_of(job: Job) -> GpuFault | None:
    if job.device.type == "cuda":
        return gpu_fault(job.device.index or 0)
    return gpu_fault(int(os.environ.get("LOCAL_RANK") or 0))


@cache
def gpu_fault(local_rank: int) -> GpuFault | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in HIDING:
        return None
    with warnings.catch_warnings(action="ignore"):  # torch's own, which the message replaces
        if torch.cuda.is_available():
            return _try_card(_gpu_of(local_rank))
        if asked := _gpu_request():
            return GpuFault(f"{asked}, but {_why_torch_sees_none()}")
        return (
            GpuFault(f"This machine has a GPU, but {_why_torch_sees_none()}", False)
            if _has_nvidia_gpu()
            else None
        )


def _gpu_of(local_rank: int) -> torch.device:
    """Return a local rank's GPU.

    Where SLURM binds GPUs to tasks, each sees only its own. The launcher finds ranks that truly share.
    """
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def _gpu_request() -> str | None:
    for name in "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE":  # two lists, and a count
        if (value := os.environ.get(name)) and (name, value) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"SLURM has given this job GPUs ({name}={value})"
    # The deepspeed launcher, known by CROSS_SIZE, sets it by itself, also on a machine that has no GPU.
    if (value := os.environ.get("CUDA_VISIBLE_DEVICES")) and "CROSS_SIZE" not in os.environ:
        return f"CUDA_VISIBLE_DEVICES={value} asks for a GPU"
    return None


def _has_nvidia_gpu() -> bool:
    """Return whether the machine has an NVIDIA GPU.

    nvidia-smi fails where the driver is faulty, and WSL has no device files.
    """
    files = list(DEVICE_FILES.glob("nvidia[0-9]*"))
    if "SLURM_JOB_ID" in os.environ:  # it bars a job from the GPUs of other jobs
        files = [file for file in files if os.access(file, os.R_OK)]
    if files or torch.cuda.device_count():
        return True
    listing = output_of("nvidia-smi", "-L")
    return bool(listing.strip()) and "No devices" not in listing


def _why_torch_sees_none() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built for the CPU alone. Install a build for CUDA."
    cause = "it finds none"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = _first_sentence(error)
    return (
        f"torch for CUDA {torch.version.cuda} cannot use one: {cause}. Check the driver with nvidia-smi. "
        f"CUDA 13 needs driver 580 or newer; with an older one, run {CUDA_12}."
    )


def _try_card(device: torch.device) -> GpuFault | None:
    try:
        if missing := _missing_code(device):
            return GpuFault(missing)
        _run_a_kernel(device)
    except RuntimeError as error:
        return GpuFault(
            f"GPU {device.index} fails at its first operation: {_first_sentence(error)}. "
            "Look in nvidia-smi for faults, and for another program that holds it."
        )
    return None


def _run_a_kernel(device: torch.device) -> None:
    torch.ones(1, device=device).item()


def _missing_code(device: torch.device) -> str | None:
    """Explain it if torch has no code for this GPU.

    Machine code (sm) runs within its major version, and PTX (compute) on any later card.
    """
    built = [
        (kind, int(number))
        for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    major, minor = torch.cuda.get_device_capability(device)
    card = 10 * major + minor
    if not built or any(code <= card and (kind == "compute" or code // 10 == major) for kind, code in built):
        return None
    older = card < min(code for _, code in built)
    return (
        f"torch {torch.__version__} has no code for this GPU: {torch.cuda.get_device_name(device)} is "
        f"sm_{card}, and the build has {', '.join(f'{kind}_{code}' for kind, code in built)}. "
        + (f"Run {CUDA_12}." if older else "Install a build of torch for a newer CUDA.")
    )


def _first_sentence(error: Exception) -> str:
    return re.split(r"\. |\n", str(error).strip())[0].rstrip(".")
