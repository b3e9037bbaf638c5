"""A data set that reads as from a network file system. The reader's process imports this, so it is light."""

import pickle
import time
from collections.abc import Callable
from functools import partial

from ...data.dataset import Dataset

LATENCY = 0.002  # seconds


def with_latency(dataset: Dataset) -> Dataset:
    slow = pickle.loads(pickle.dumps(dataset))  # unlike a deep copy, it shares the index
    for source in slow.sources:
        source.read = partial(_delayed, source.read)
    return slow


def _delayed(read: Callable[..., bytes], *place: int) -> bytes:
    time.sleep(LATENCY)
    return read(*place)
