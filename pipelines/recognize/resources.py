"""Checks a run against its devices' memory, and gives advice before it starts or when memory runs out."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import psutil
import torch

from ..runtime.errors import InputError
from ..runtime.hardware.memory import spare_memory
from ..runtime.hardware.out_of_memory import OutOfMemory, failed_allocation
from ..runtime.job import Job
from .advice import memory_advice, memory_remedies
from .batch_advice import small_batch_advice
from .config import FaceConfig
from .footprint import GIB, Cluster, RunFootprint

log = logging.getLogger(__name__)

MAX_OVERSHOOT = 2  # times the memory that there is
WANTED_SAVING = 0.25  # asked of a remedy where the prediction was too low
USES = {
    "backbone_state": "the backbone's weights, which follow model.name, model.side and model.dim",
    "backbone_activations": "the backbone's activations, which follow train.batch and model.side",
    "images": "the images, which follow train.batch and model.side",
    "runtime": "an allowance for CUDA and its libraries",
    "head_state": "the head's weights, which follow the identities, model.dim and head.state_dtype",
    "head_scratch": "the head's buffers, which follow train.batch",
    "head_workspace": "the head's logits, which follow head.workspace_mb",
}


def check_resources(config: FaceConfig, identities: int, job: Job) -> None:
    """Refuse a run that cannot fit, and warn of small batches. All ranks call it, before they build."""
    job.on_all(lambda: _check_memory(RunFootprint(config, identities, cluster_of(job))))
    for line in small_batch_advice(config, job.world_size) if job.device.type == "cuda" else ():
        log.warning(line)


@contextmanager
def explaining_memory(config: FaceConfig, identities: int, job: Job) -> Iterator[None]:
    """Turn a failed allocation into `plan`'s advice. It may be one rank's, so this holds no collective."""
    try:
        yield
    except Exception as error:
        if not (cause := failed_allocation(error)):
            raise
        run = RunFootprint(config, identities, cluster_of(job))
        raise OutOfMemory(f"Out of memory ({cause}).\n{_advice(run)}") from error


def cluster_of(job: Job) -> Cluster:
    """Describe a job's devices. On a CPU, a rank's memory is what it holds and its share of what is spare."""
    if job.device.type == "cuda":
        return Cluster(job.world_size, torch.cuda.get_device_properties(job.device).total_memory)
    share = spare_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    held = psutil.Process().memory_info()
    return Cluster(job.world_size, share + held.rss - getattr(held, "shared", 0), on_cpu=True)


def _check_memory(run: RunFootprint) -> None:
    """Refuse a run that is far too large. A prediction can be wrong, so one that is close may try."""
    memory, cluster = run.memory(), run.cluster
    room = cluster.gpu_bytes + (psutil.swap_memory().free if cluster.on_cpu else 0)
    needed = sum(size for use, size in memory.items() if use not in ("runtime", "head_workspace"))
    if memory["head_state"] + memory["backbone_state"] > room or needed > MAX_OVERSHOOT * room:
        raise InputError(f"Out of memory: the run is too large to try.\n{_advice(run)}")
    if cluster.on_cpu and not run.fits():
        # Linux grants more memory than it has, so there may be no failed allocation to explain.
        log.warning("The system may kill this run for lack of memory. %s", _advice(run))


def _advice(run: RunFootprint) -> str:
    """Return the predicted memory and the changes that would lower it, as a message."""
    cluster, needed = run.cluster, sum(run.memory().values())
    sizes = f"svface plan predicts {needed / GIB:,.1f} GiB of the {cluster.gpu_bytes / GIB:,.1f} on each"
    if not run.fits():
        largest = max(run.memory().items(), key=lambda use: use[1])[0]
        title = f"{sizes} {cluster.unit}. The largest part is {USES[largest]}. Do one of these:"
        return _listed(title, [*memory_advice(run)])
    # Kept logits follow the free memory, so they would shrink to meet any target.
    lean = run.changed({"head.workspace_mb": 0})
    memory = lean.memory()
    target = sum(memory.values()) - int(WANTED_SAVING * (sum(memory.values()) - memory["runtime"]))
    remedies = memory_remedies(replace(lean, cluster=replace(cluster, gpu_bytes=target)))
    if (kept := needed - sum(memory.values())) > needed / 100:
        remedies.insert(0, f"Set head.workspace_mb=0, which frees {kept / GIB:,.1f} GiB.")
    look = "free -h, and the job's limit" if cluster.on_cpu else "nvidia-smi"
    return _listed(
        f"{sizes} {cluster.unit}, so other programs may hold the rest: check {look}. "
        "If none does, the prediction is too low. To need less:",
        remedies or ["Lower train.batch, or choose a smaller model.name."],
    )


def _listed(title: str, lines: list[str]) -> str:
    return "\n  ".join([title, *lines])
