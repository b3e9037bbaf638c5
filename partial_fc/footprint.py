"""A head's memory and network traffic per rank, computed from its shapes without allocating anything."""

from dataclasses import dataclass

from .cpp_kernels import worth_building
from .tiles import default_tile_rows

FLOAT, INDEX = 4, 8


@dataclass(frozen=True)
class Footprint:
    """The bytes that a head with a fused optimiser needs on the rank with the most classes."""

    num_classes: int
    dim: int
    batch: int  # of one forward pass, on all ranks together
    ranks: int = 1
    sample_rate: float = 1.0
    micro_batches: int = 1
    compute_bytes: int = FLOAT
    adam: bool = False
    support_vectors: bool = True
    on_cpu: bool = False
    triton: bool = True  # the kernels are "auto", which on a CPU can mean C++
    float16: bool = False
    state_bytes: int = FLOAT  # of a stored value

    @property
    def state(self) -> int:
        """The bytes of the centres, the optimiser's moments, and any counter for each row."""
        tables = 3 if self.adam else 2
        counter = FLOAT * (self.adam or self._sampling)
        return self._shard_rows * (tables * self.dim * self.state_bytes + counter)

    @property
    def all_logits(self) -> int:
        """The workspace that keeps every tile. A smaller one costs time, not correctness."""
        return self.micro_batches * self.batch * self._sampled_rows * self.compute_bytes

    def logits(self, workspace: int) -> int:
        """Return the bytes of the kept tiles, and of one more to recompute in unless all are kept."""
        spare = self._tile_rows * self.batch * self.compute_bytes
        return self.all_logits if self.all_logits <= workspace else workspace + spare

    @property
    def scratch(self) -> int:
        """The bytes of the tiles being computed, and of all buffers that have the size of the batch."""
        logits, rows, batch = self._tile_rows * self.batch, self._tile_rows * self.dim, self.batch * self.dim
        total = (rows + (1 + 2 * self.micro_batches) * batch) * self.compute_bytes
        total += (5 + self.micro_batches * (self.compute_bytes < FLOAT)) * batch * FLOAT
        if self._sampling:
            total += 12 * self._sampled_rows * INDEX
        if self.micro_batches > 1:
            positives = self.micro_batches * min(self.batch, self._shard_rows) if self._sampling else 0
            total += (rows + positives * self.dim) * FLOAT
        total += self.float16 * rows * FLOAT
        narrow_state = self.state_bytes < FLOAT
        copies_rows = self._sampling or narrow_state
        in_cpp = self.on_cpu and self.triton and not self.float16
        if in_cpp and worth_building(self.batch, int(self.sample_rate * self._shard_rows), self.dim):
            total += self.adam * (1 + 2 * copies_rows + (self.compute_bytes < FLOAT)) * rows * FLOAT
            total += self.adam * narrow_state * self._sampling * rows * self.state_bytes
        elif self.on_cpu or not self.triton:
            narrow, copied = self.compute_bytes < FLOAT, rows * copies_rows
            first = max(copied, batch, narrow * max(logits, rows))
            second = max(copied, self.support_vectors * logits)
            total += (first + second + rows + narrow * rows) * FLOAT
            total += narrow_state * rows * (2 * FLOAT + self.state_bytes)  # the random bits, and the result
        return total

    @property
    def sent(self) -> int:
        """The bytes that a rank sends in a step.

        On a ring, all-gather and reduce-scatter send their tensor once, and all-reduce twice.
        """
        gathered, scattered = self.dim * FLOAT + INDEX, self.dim * FLOAT
        reduced = FLOAT + 2 * FLOAT + 3 * INDEX  # the target, two maxima and three sums
        per_sample = gathered + scattered + 2 * reduced
        return self.micro_batches * self.batch * per_sample * (self.ranks - 1) // self.ranks

    @property
    def _tile_rows(self) -> int:
        return min(self._sampled_rows, default_tile_rows(self.batch, on_cpu=self.on_cpu))

    @property
    def _shard_rows(self) -> int:
        return -(-self.num_classes // self.ranks)

    @property
    def _sampling(self) -> bool:
        return self.sample_rate < 1

    @property
    def _sampled_rows(self) -> int:
        return max(int(self.sample_rate * self._shard_rows), min(self.batch, self._shard_rows))
