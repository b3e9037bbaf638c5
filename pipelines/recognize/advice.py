"""What to change in a run that does not fit its GPUs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..runtime.config import as_override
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

    def setting(key: str, values: Iterable[object], note: str = "") -> dict[str, RunFootprint]:
        return {f"Set {as_override(key, value)}{note}": run.changed({key: value}) for value in values}

    unit = "CPU ranks, each with as much memory" if run.cluster.on_cpu else "GPUs"
    clusters = (replace(run.cluster, gpus=gpus * factor) for factor in doublings)
    smaller_dims = (dim for dim in (256, 128) if dim < run.config.model.dim)
    remedies = [
        setting("head.workspace_mb", [None], ", to size it by the free memory"),
        setting("train.precision", ["auto"]),
        setting("head.state_dtype", ["bfloat16"]),
        setting("train.recompute", [True]),
        setting("train.zero", [1, 2] if allows_zero(run.config) else []),
        setting("train.accumulate", (train.accumulate * factor for factor in doublings)),
        {f"Use {cluster.gpus:,} {unit}": replace(run, cluster=cluster) for cluster in clusters},
        setting("model.dim", smaller_dims, ", at some cost in accuracy"),
    ]
    found = [next((text for text, other in options.items() if works(other)), None) for options in remedies]
    return [f"{text}." for text in found if text]
