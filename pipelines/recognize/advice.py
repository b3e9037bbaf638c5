"""What to change in a run that does not fit its GPUs."""

import math
from collections.abc import Iterator
from dataclasses import replace

from .config import FaceConfig
from .footprint import GIB, RunFootprint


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
    """Return changes that make a run fit. Each is enough by itself, at the mildest value that fits."""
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
