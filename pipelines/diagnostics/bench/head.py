"""Times a whole step of the head and of its baselines, each in processes of its own. It needs only torch."""

import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

import partial_fc

from ...runtime.errors import InputError
from ...runtime.hardware.machine import keep_freed_memory
from ...runtime.hardware.out_of_memory import failed_allocation
from ...runtime.hardware.precision import has_bfloat16
from ...runtime.job import default_device
from .. import meters
from . import baselines

MIB = 1 << 20
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Case:
    classes: int
    sample_rate: float = 1.0
    batch: int = 512
    dim: int = 512
    t: float = 1.2
    workspace_mb: float | None = None
    ranks: int = 1
    threads: int | None = None
    """CPU threads per rank. By default torch's threads are divided among the ranks."""
    steps: int = 5
    state_dtype: str = "float32"
    """The type in which svface's head stores its centres and momentum. The baselines keep float32."""


@dataclass(frozen=True)
class HeadTiming:
    """One head's figures on rank 0. They are None where they do not apply, or if it ran out of memory."""

    head: str
    dtype: str
    seconds: float | None = None
    """The median of forward, backward and SGD together."""
    peak_mib: float | None = None
    """The peak memory beyond weights and momentum."""
    products_seconds: float | None = None
    floor_seconds: float | None = None
    """The time of the matrix products, plus one read and write of the sampled weights and momentum."""
    speedup: float | None = None
    """Relative to the baseline: on a GPU the one of the same dtype, and on a CPU the one in float32."""


@dataclass(frozen=True)
class HeadBench:
    case: Case
    device: str
    rows: list[HeadTiming]


def bench_head(
    case: Case, *, baseline: bool = True, peer: Path | None = None, bfloat16: bool | None = None
) -> HeadBench:
    """Time each head, by default also in bfloat16 where the device has it. The baseline needs one rank."""
    device = default_device()
    _check(case, device)
    case = replace(case, threads=case.threads or max(1, torch.get_num_threads() // case.ranks))
    bfloat16 = has_bfloat16(device) if bfloat16 is None else bfloat16
    dtypes = ["float32", "bfloat16"] if bfloat16 else ["float32"]
    wanted = [("svface", dtype) for dtype in dtypes]
    if peer:
        peer = baselines.find_peer(peer)
        wanted.insert(0, ("arcface_torch", "float32"))
    if baseline and case.ranks == 1:
        wanted[:0] = [("baseline", dtype) for dtype in (dtypes if device.type == "cuda" else dtypes[:1])]

    rows = [measure_alone(case, HeadTiming(*names), peer) for names in wanted]
    plain = {row.dtype: row.seconds for row in rows if row.head == "baseline"}
    for index, row in enumerate(rows):
        if row.seconds and (seconds := plain.get(row.dtype, plain.get("float32"))):
            rows[index] = replace(row, speedup=seconds / row.seconds)
    name = torch.cuda.get_device_name() if device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    return HeadBench(case, name, rows)


def _check(case: Case, device: torch.device) -> None:
    if sys.platform != "linux":
        raise InputError("bench head: reads memory figures that only Linux keeps. Run it there.")
    if not 0 < case.sample_rate <= 1:
        raise InputError(
            f"--sample-rate: {case.sample_rate} is out of range. Give a fraction above 0, up to 1."
        )
    if case.batch % case.ranks:
        raise InputError(f"--batch: {case.batch} does not split over {case.ranks} ranks. Give a multiple.")
    if device.type == "cuda" and case.ranks > torch.cuda.device_count():
        raise InputError("--nproc: each rank needs a GPU of its own. Start fewer.")


def measure_alone(case: Case, row: HeadTiming, peer: Path | None = None) -> HeadTiming:
    """Time one head in one type in fresh processes, and return its row with the figures."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(case.ranks, spawn) as pool:
        store = (Path(folder) / "store").as_uri()
        places = (
            baselines.BenchRank(store, rank, case.ranks, default_device(rank), case.threads or 1)
            for rank in range(case.ranks)
        )
        ranks = [pool.submit(_measure, case, row, peer, place) for place in places]
        try:
            return ranks[0].result()
        except RuntimeError as error:
            if isinstance(error, BrokenProcessPool) or failed_allocation(error):
                return row
            raise


def _measure(case: Case, row: HeadTiming, peer: Path | None, place: baselines.BenchRank) -> HeadTiming:
    device, dtype = place.device, getattr(torch, row.dtype)
    place.join()
    torch.manual_seed(place.rank)

    _Stepper(replace(case, classes=64, batch=8 * case.ranks), row, peer, device).step()  # loads the libraries
    before, _ = meters.memory(device)
    stepper = _Stepper(case, row, peer, device)
    for _ in range(WARM_UP_STEPS):
        stepper.step()
    peak = meters.memory(device)[1] - before - 2 * stepper.weight.nbytes
    if device.type == "cpu":  # as in training, for every head. Kept pages would have inflated the peak
        keep_freed_memory(True)
        for _ in range(WARM_UP_STEPS):
            stepper.step()

    # Steps and bare products take turns, so that a busy spell of the machine slows both.
    sampled = int(case.sample_rate * len(stepper.weight))
    steps, products = [], []
    for _ in range(case.steps):
        dist.barrier()
        steps.append(meters.seconds(stepper.step, device, repeats=10 if device.type == "cuda" else 1))
        if row.head == "svface":
            products.append(meters.product_seconds(sampled, case.batch, case.dim, dtype, device))
    row = replace(row, seconds=statistics.median(steps), peak_mib=peak / MIB)
    if products:
        bare = statistics.median(products)
        traffic = meters.traffic_seconds(2 * sampled * case.dim * stepper.weight.itemsize, device)
        row = replace(row, products_seconds=bare, floor_seconds=bare + traffic)
    dist.destroy_process_group()
    return row


class _Stepper:
    """A head with SGD, and random batches for it."""

    def __init__(self, case: Case, row: HeadTiming, peer: Path | None, device: torch.device) -> None:
        self._case, self._device = case, device
        dtype, options = getattr(torch, row.dtype), {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
        self._head: torch.nn.Module
        self._optimizer: torch.optim.Optimizer
        if row.head == "svface":
            loss = partial_fc.Loss(partial_fc.AM(baselines.MARGIN), case.t, baselines.SCALE)
            self._head = partial_fc.PartialFC(
                case.classes, case.dim, loss, case.sample_rate,
                compute_dtype=dtype, state_dtype=getattr(torch, case.state_dtype),
                workspace_mb=case.workspace_mb, device=device,
            )  # fmt: skip
            self._optimizer = partial_fc.SGD(self._head, **options)
        else:
            peer = peer if row.head == "arcface_torch" else None
            self._head = baselines.other_head(peer, case.classes, case.dim, case.sample_rate, dtype, device)
            self._optimizer = torch.optim.SGD(self._head.parameters(), **options)  # type: ignore[arg-type]
        (self.weight,) = self._head.parameters()

    def step(self) -> None:
        case, size = self._case, self._case.batch // self._case.ranks
        embeddings = torch.randn(size, case.dim, device=self._device, requires_grad=True)
        self._head(embeddings, torch.randint(case.classes, (size,), device=self._device)).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
