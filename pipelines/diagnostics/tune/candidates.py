"""The settings worth trying next to the best so far."""

import math
from collections.abc import Callable, Iterator

from ...data.settings import decoding_threads, has_dali
from ...recognize.advice import allows_zero
from ...recognize.batch_advice import MIN_IMAGES_PER_GPU
from ...recognize.config import FaceConfig
from ...recognize.footprint import MIB, RunFootprint
from .trial import Changes, Measurement

Knob = Callable[[FaceConfig, Measurement], Iterator[Changes]]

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


def knobs(untuned: Measurement) -> list[Knob]:
    """Return the settings to try, in order.

    What changes the network's graph comes before compiling it. A slow loader would hide every gain.
    """
    data = [_threads, _loader]
    network = [_precision, _layout, _recompute, _accumulate, _compile, _graphs]
    rest = [*network, _reduction, _zero, _kernels, _workspace]
    return [*data, *rest, *data] if untuned.waiting > MUCH_WAITING else [*rest, *data]


def ways_to_fit(config: FaceConfig, ranks: int) -> Iterator[Changes]:
    """Yield changes for a config that runs out of memory.

    Those that leave BatchNorm's batch alone come first.
    """
    yield from ({key: value} for key, value in LEAN.items())
    yield LEAN
    parts = config.train.accumulate
    while config.train.batch % (ranks * (parts := 2 * parts)) == 0 and config.train.batch > ranks * parts:
        yield {"train.accumulate": parts}


def footprint(config: FaceConfig, last: Measurement) -> RunFootprint:
    return RunFootprint(config, last.machine.identities, last.machine.cluster)


def _precision(_: FaceConfig, last: Measurement) -> Iterator[Changes]:
    types = ["bfloat16"] * last.machine.has_bfloat16
    types.append("float32" if last.machine.cluster.on_cpu else "float16")
    yield from ({"train.precision": name} for name in types if name != last.precision)


def _layout(config: FaceConfig, _: Measurement) -> Iterator[Changes]:
    yield {"train.channels_last": not config.train.channels_last}


def _recompute(config: FaceConfig, _: Measurement) -> Iterator[Changes]:
    yield {"train.recompute": False}


def _accumulate(config: FaceConfig, last: Measurement) -> Iterator[Changes]:
    """Yield other amounts of gradient accumulation.

    More gradient accumulation can suit a CPU's caches, but must leave BatchNorm enough images.
    """
    parts, run = config.train.accumulate, footprint(config, last)
    if parts > 1:
        yield {"train.accumulate": max(fewer for fewer in range(1, parts) if parts % fewer == 0)}
    if run.cluster.on_cpu and run.own_batch % 2 == 0 and run.own_batch // 2 >= MIN_IMAGES_PER_GPU:
        yield {"train.accumulate": 2 * parts}


def _compile(config: FaceConfig, _: Measurement) -> Iterator[Changes]:
    yield {"train.compile": not config.train.compile}


def _graphs(config: FaceConfig, last: Measurement) -> Iterator[Changes]:
    if not (last.machine.cluster.on_cpu or last.mode == "eager" or config.train.zero):
        yield {"train.cuda_graphs": last.mode != "cuda graphs"}


def _reduction(config: FaceConfig, last: Measurement) -> Iterator[Changes]:
    cluster = last.machine.cluster
    if cluster.gpus > 1:
        half = "bfloat16" if cluster.on_cpu else "float16"
        yield {"train.reduce_dtype": half if config.train.reduce_dtype == "float32" else "float32"}


def _zero(config: FaceConfig, last: Measurement) -> Iterator[Changes]:
    """Yield the ZeRO stages worth trying.

    Stage 1 shares out the optimiser's work. Stage 2 adds only traffic to that.
    """
    yield {"train.zero": 0}
    if last.machine.cluster.gpus > 1 and allows_zero(config):
        yield {"train.zero": 1}


def _kernels(config: FaceConfig, last: Measurement) -> Iterator[Changes]:
    if not last.machine.cluster.on_cpu:
        yield {"head.kernels": "torch" if config.head.kernels == "auto" else "auto"}


def _workspace(config: FaceConfig, last: Measurement) -> Iterator[Changes]:
    """Keep all logits, or none: a product can cost less than the trip to memory."""
    run = footprint(config, last)
    if (everything := run.head.all_logits) >= FEWEST_LOGITS:
        if run.memory()["head_workspace"] != everything:
            yield {"head.workspace_mb": math.ceil(everything / MIB)}
        yield {"head.workspace_mb": 0}


def _loader(config: FaceConfig, _: Measurement) -> Iterator[Changes]:
    if has_dali():
        yield {"data.loader": "torch" if config.data.loader == "dali" else "dali"}


def _threads(config: FaceConfig, last: Measurement) -> Iterator[Changes]:
    threads = own_threads(config, last)
    counts = 2 * threads, threads // 2
    yield from ({"data.threads": count} for count in counts if 1 <= count <= min(last.machine.cores, 256))


def own_threads(config: FaceConfig, last: Measurement) -> int:
    return decoding_threads(config.data.threads, "cpu" if last.machine.cluster.on_cpu else "cuda")
