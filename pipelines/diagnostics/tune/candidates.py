"""The settings worth trying next to the best so far."""

import math
from collections.abc import Iterator

from ...data.settings import has_dali
from ...recognize.advice import allows_zero
from ...recognize.batch_advice import MIN_IMAGES_PER_GPU
from ...recognize.config import FaceConfig
from ...recognize.footprint import MIB, RunFootprint
from ...runtime.threads import decoding_threads
from .trial import Changes, Measurement

PLAIN: Changes = {
    "train.precision": "float32",
    "train.reduce_dtype": "float32",
    "train.zero": 0,
    "train.channels_last": False,
    "train.compile": False,
    "train.cuda_graphs": False,
    "data.loader": "torch",
    "head.kernels": "torch",
}
LEAN: Changes = {"train.recompute": True, "head.workspace_mb": 0}
MUCH_WAITING = 0.05
FEWEST_LOGITS = 16 * MIB  # less is not worth a trial


def keys_to_try(untuned: Measurement) -> list[str]:
    """Return the keys in the order in which they are tried.

    What changes the network's graph comes before compiling it. A slow loader would hide every gain.
    """
    data = ["data.threads", "data.loader"]
    graph = ["train.precision", "train.channels_last", "train.recompute", "train.accumulate"]
    compiling = ["train.compile", "train.cuda_graphs"]
    rest = ["train.reduce_dtype", "train.zero", "head.kernels", "head.workspace_mb"]
    return [*(data if untuned.waiting > MUCH_WAITING else []), *graph, *compiling, *rest, *data]


def values_to_try(key: str, config: FaceConfig, last: Measurement) -> Iterator[object]:
    """Yield the values of one key that might beat `config`, which gave the measurement `last`."""
    train, on_cpu, several = config.train, last.machine.cluster.on_cpu, last.machine.cluster.gpus > 1
    match key:
        case "train.precision":
            types = ["bfloat16"] * last.machine.has_bfloat16 + ["float32" if on_cpu else "float16"]
            yield from (name for name in types if name != last.precision)
        case "train.channels_last":
            yield not train.channels_last
        case "train.recompute":
            yield False
        case "train.accumulate":  # more can suit a CPU's caches, but must leave BatchNorm enough images
            if (parts := train.accumulate) > 1:
                yield max(fewer for fewer in range(1, parts) if parts % fewer == 0)
            own_batch = footprint(config, last).own_batch
            if on_cpu and own_batch % 2 == 0 and own_batch // 2 >= MIN_IMAGES_PER_GPU:
                yield 2 * parts
        case "train.compile":
            yield not train.compile
        case "train.cuda_graphs" if not (on_cpu or last.mode == "eager" or train.zero):
            yield last.mode != "cuda graphs"
        case "train.reduce_dtype" if several:
            half = "bfloat16" if on_cpu else "float16"
            yield half if train.reduce_dtype == "float32" else "float32"
        case "train.zero":  # stage 1 shares out the optimiser's work. Stage 2 adds only traffic to that
            yield from (0, 1) if several and allows_zero(config) else (0,)
        case "head.kernels" if not on_cpu:
            yield "torch" if config.head.kernels == "auto" else "auto"
        case "head.workspace_mb" if (run := footprint(config, last)).head.all_logits >= FEWEST_LOGITS:
            # Keep all logits, or none: a product can cost less than the trip to memory.
            if run.memory()["head_workspace"] != run.head.all_logits:
                yield math.ceil(run.head.all_logits / MIB)
            yield 0
        case "data.loader" if has_dali():
            yield "torch" if config.data.loader == "dali" else "dali"
        case "data.threads":
            threads, most = own_threads(config, last), min(last.machine.cores, 256)
            yield from (count for count in (2 * threads, threads // 2) if 1 <= count <= most)


def ways_to_fit(config: FaceConfig, ranks: int) -> Iterator[Changes]:
    """Yield changes for a config that runs out of memory, first those that keep BatchNorm's batch."""
    yield from ({key: value} for key, value in LEAN.items())
    yield LEAN
    parts = config.train.accumulate
    while config.train.batch % (ranks * (parts := 2 * parts)) == 0 and config.train.batch > ranks * parts:
        yield {"train.accumulate": parts}


def footprint(config: FaceConfig, last: Measurement) -> RunFootprint:
    return RunFootprint(config, last.machine.identities, last.machine.cluster)


def own_threads(config: FaceConfig, last: Measurement) -> int:
    return decoding_threads(config.data.threads, "cpu" if last.machine.cluster.on_cpu else "cuda")
