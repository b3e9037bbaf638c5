"""What to change in a run whose batch or memory does not suit its GPUs."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..models.registry import skeleton
from ..models.settings import ModelSettings
from .config import FaceConfig
from .footprint import GIB, RunFootprint

# The published recipes give a GPU 128 images. Half of that is a rule of thumb, not a measured edge.
MIN_IMAGES_PER_GPU, USUAL_IMAGES_PER_GPU = 64, 128


def has_batch_norm(model: ModelSettings) -> bool:
    return any(name.endswith("running_mean") for name, _ in skeleton(model).named_buffers())


def allows_zero(config: FaceConfig) -> bool:
    return config.train.optimizer != "muon" and not config.train.cuda_graphs


def uneven_batch_advice(run: RunFootprint) -> Iterator[str]:
    train = run.config.train
    parts = train.accumulate * run.cluster.gpus
    if not run.splits():
        yield (
            f"train.batch={train.batch} does not give each of {run.cluster.gpus} GPUs an equal batch of 2 or "
            f"more. Set a multiple of {parts}, such as train.batch={parts * max(2, run.own_batch)}."
        )


def small_batch_advice(config: FaceConfig, gpus: int) -> Iterator[str]:
    train = config.train
    own_batch, uneven = divmod(train.batch, train.accumulate * gpus)
    if uneven or own_batch >= MIN_IMAGES_PER_GPU:
        return
    harm = "much of each GPU is idle"
    if has_batch_norm(config.model):
        harm = f"BatchNorm's statistics, which each GPU computes separately, are noisy, and {harm}"
    batch = USUAL_IMAGES_PER_GPU * gpus * train.accumulate
    growth = batch / train.batch
    lr = train.lr * (growth if train.optimizer == "sgd" else math.sqrt(growth))
    warmup = "" if train.warmup else " train.warmup=0.1"
    remedies = [f"start a new run with train.batch={batch} train.lr={lr:.3g}{warmup}"]
    if train.accumulate > 1:
        remedies.insert(0, "lower train.accumulate")
    elif fewer := _most_gpus(train.batch, gpus):
        remedies.insert(0, f"use {fewer} GPU{'s' * (fewer > 1)}")
    parts = f" and train.accumulate={train.accumulate}" if train.accumulate > 1 else ""
    yield (
        f"train.batch={train.batch} is for all GPUs together: with {gpus}{parts}, each has only "
        f"{own_batch} images at a time. Below {MIN_IMAGES_PER_GPU}, {harm}. "
        f"To avoid that, {', or '.join(remedies)}."
    )


def _most_gpus(batch: int, gpus: int) -> int | None:
    counts = range(min(gpus, batch // MIN_IMAGES_PER_GPU), 0, -1)
    return next((count for count in counts if batch % count == 0), None)


def memory_advice(run: RunFootprint) -> Iterator[str]:
    if run.fits():
        return
    found = memory_remedies(run)
    needed, unit = sum(run.memory().values()) / GIB, run.cluster.unit
    yield from found or [
        f"Use {unit}s of {math.ceil(needed):,} GiB, or combine more {unit}s with a smaller train.batch "
        "or network."
    ]


def memory_remedies(run: RunFootprint) -> list[str]:
    """Each is enough by itself, at the mildest value that fits."""
    train, gpus = run.config.train, run.cluster.gpus
    doublings = [1 << power for power in range(1, 15)]

    def works(other: RunFootprint) -> bool:
        return other.fits() and (other.splits() or not run.splits())

    remedies: list[dict[str, RunFootprint]] = [
        {"Set head.workspace_mb=null, to size it by the free memory": run.changed("head", workspace_mb=None)},
        {"Set train.precision=auto": run.changed("train", precision="auto")},
        {"Set head.state_dtype=bfloat16": run.changed("head", state_dtype="bfloat16")},
        {"Set train.recompute=true": run.changed("train", recompute=True)},
        {
            f"Set train.zero={stage}": run.changed("train", zero=stage)
            for stage in (1, 2)
            if allows_zero(run.config)
        },
        {
            f"Set train.accumulate={parts}": run.changed("train", accumulate=parts)
            for parts in (train.accumulate * factor for factor in doublings)
        },
        {
            f"Use {count:,} {run.cluster.unit}s{', each with as much memory' * run.cluster.on_cpu}": replace(
                run, cluster=replace(run.cluster, gpus=count)
            )
            for count in (gpus * factor for factor in doublings)
        },
        {
            f"Set model.dim={dim}, at some cost in accuracy": run.changed("model", dim=dim)
            for dim in (256, 128)
            if dim < run.config.model.dim
        },
    ]
    found = [next((text for text, other in options.items() if works(other)), None) for options in remedies]
    return [f"{text}." for text in found if text]
