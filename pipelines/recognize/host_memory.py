"""A generous estimate of a rank's main memory, for `submit` to ask for. Unlike `plan`, it needs no torch."""

from .config import FaceConfig

MIB, GIB = 1 << 20, 1 << 30
# Allowances for the libraries, the backbone's state, the reader, the compilers and some page cache.
BESIDE_A_GPU, ON_A_CPU = 16 * GIB, 6 * GIB
ACTIVATIONS_PER_IMAGE = 256 * MIB  # of the largest presets, at a side of 112


def host_memory(config: FaceConfig, identities: int, ranks: int, on_gpus: bool) -> int:
    """Return the bytes for one of `ranks`."""
    train = config.train
    tables = 0 if config.distill.alone else 2 if train.optimizer == "sgd" else 3
    item_bytes = 2 if config.head.state_dtype == "bfloat16" else 4
    head = tables * -(-identities // ranks) * config.model.dim * item_bytes
    if on_gpus:
        return BESIDE_A_GPU + head  # a checkpoint is written from a copy in main memory
    images = train.batch / train.accumulate / ranks * (config.model.side / 112) ** 2
    return ON_A_CPU + 2 * head + int(images * ACTIVATIONS_PER_IMAGE)
