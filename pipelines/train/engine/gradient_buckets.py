"""The network's gradients in one flat buffer, all-reduced in buckets while the backward pass still runs.

DeepSpeed's ZeRO 0 reduces them only afterwards. DDP lays its buckets out again after the first step, so a
resumed run would add in another order than an undisturbed one; these buckets never change.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...runtime.job import Job

BUCKETS = 12  # the last one cannot overlap with anything
MIN_BUCKET_BYTES = 256 << 10
ALIGNMENT = 16  # elements; fused kernels are slower on unaligned tensors


def bucket_bytes(parameters: Sequence[nn.Parameter]) -> int:
    """Return the bytes of float32 at which a bucket is full."""
    return max(MIN_BUCKET_BYTES, sum(parameter.nbytes for parameter in parameters) // BUCKETS)


@dataclass
class _Bucket:
    parameters: list[nn.Parameter]
    gradients: list[Tensor]
    flat: Tensor
    payload: Tensor
    """What is all-reduced: `flat` itself, or its copy in 16 bits."""
    missing: int = 0
    exchange: dist.Work | None = None


class GradientBuckets:
    """Averages gradients over the ranks into `flat`. Run each backward pass in `collecting`, then `wait`."""

    def __init__(self, parameters: Sequence[nn.Parameter], reduce_dtype: torch.dtype, job: Job) -> None:
        self._ranks = job.world_size
        self._parameters = list(reversed(parameters))  # about the order in which gradients arrive
        starts = [0, *accumulate(-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in self._parameters)]
        self.flat = torch.zeros(starts[-1], device=job.device)
        self.gradients = [
            self.flat.as_strided(parameter.shape, parameter.stride(), start)
            for parameter, start in zip(self._parameters, starts, strict=False)
        ]
        self._buckets: list[_Bucket] = []
        first, full = 0, bucket_bytes(parameters) // self.flat.itemsize
        for end in range(1, len(starts)):
            if end == len(parameters) or (self._ranks > 1 and starts[end] - starts[first] >= full):
                flat = self.flat[starts[first] : starts[end]]
                payload = flat.to(reduce_dtype) if self._ranks > 1 else flat
                self._buckets.append(
                    _Bucket(self._parameters[first:end], self.gradients[first:end], flat, payload)
                )
                first = end
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrive, bucket))
            for bucket in self._buckets[:-1]
            for parameter in bucket.parameters
        ]
        self._next, self._adds, self._sends = len(self._buckets), False, False

    @contextmanager
    def collecting(self, first: bool, last: bool) -> Iterator[None]:
        """Collect the gradients of the backward pass of one micro-batch of a step."""
        self._next, self._adds, self._sends = 0, not first, last and self._ranks > 1
        for bucket in self._buckets:
            bucket.missing = len(bucket.parameters)
        yield
        while self._next < len(self._buckets):  # the last, and any behind a parameter that was not used
            self._collect_next()

    def wait(self) -> None:
        """Wait for the exchange of all buckets. On a GPU the stream waits, and not the host."""
        for bucket in self._buckets:
            if bucket.exchange:
                bucket.exchange.wait()
                bucket.exchange = None
                bucket.flat.copy_(bucket.payload)

    def lend_to_parameters(self) -> None:
        for parameter, gradient in zip(self._parameters, self.gradients, strict=True):
            parameter.grad = gradient

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrive(self, bucket: _Bucket, _: Tensor) -> None:
        bucket.missing -= 1
        # In one order on all ranks, whichever gradients each has by now.
        while self._next < len(self._buckets) and not self._buckets[self._next].missing:
            self._collect_next()

    @torch.no_grad()
    def _collect_next(self) -> None:
        bucket = self._buckets[self._next]
        self._next += 1
        arrived = [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket.parameters]
        (torch._foreach_add_ if self._adds else torch._foreach_copy_)(bucket.gradients, arrived)
        for parameter in bucket.parameters:
            parameter.grad = None  # under CUDA graphs the next replay overwrites it
        if self._sends:
            torch.div(bucket.flat, self._ranks, out=bucket.payload)  # first, so that the sum fits float16
            bucket.exchange = dist.all_reduce(bucket.payload, async_op=True)
