"""Recognises a failed allocation, whichever library reports it."""

import errno
import re

import torch

from ..errors import InputError, SvfaceError

# Only torch's allocator for GPUs has an error type. These are the words of its allocator for CPUs and of
# DALI, of CUDA and NCCL, of cuBLAS and cuDNN, and of C++.
WORDS = re.compile(r"can't allocate|out of memory|_ALLOC(ATION)?_FAILED|bad_alloc", re.IGNORECASE)


class OutOfMemory(SvfaceError, torch.OutOfMemoryError):
    """A lack of memory, with advice. A caller that catches torch's error catches this one too."""


def failed_allocation(error: BaseException | None) -> str | None:
    """Return a library's one-line account of a failed allocation, if `error` is or was caused by one."""
    if error is None or isinstance(error, InputError | OutOfMemory):
        return None
    lines = str(error).strip().splitlines() or [type(error).__name__]
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return ". ".join(lines[0].split(". ")[:3]).rstrip(".")  # the rest is allocator statistics
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return lines[0]
    if cause := failed_allocation(error.__cause__):
        return cause
    if isinstance(error, RuntimeError | SvfaceError):
        for sentence in (sentence for line in lines for sentence in line.split(". ")):
            if WORDS.search(sentence):
                return sentence.strip(". ")
    return None
