"""What `svface plan` reports: a run's memory, traffic, length and cost, and what to change."""

from dataclasses import dataclass

from ..recognize.advice import memory_advice, uneven_batch_advice
from ..recognize.batch_advice import small_batch_advice
from ..recognize.config import FaceConfig
from ..recognize.footprint import Cluster, RunFootprint
from ..train.duration import work_from
from .speed import Speed


@dataclass(frozen=True)
class Plan:
    """The predictions for one run. All but `steps` are estimates."""

    identities: int
    gpus: int
    gpu_bytes: int
    memory: dict[str, int]
    """Bytes on each GPU, by use."""
    head_bytes: int
    total_bytes: int
    fits: bool
    sent: dict[str, int]
    """Bytes that each GPU sends in a step."""
    advice: list[str]
    host_bytes: int
    """The main memory of the rank that needs most."""
    checkpoint_bytes: int
    steps: int | None
    """None for a run in epochs whose images are not counted."""
    hours: float | None
    gpu_hours: float | None
    hours_basis: str | None
    """Where the speed is from, and what the hours assume."""


def plan(
    config: FaceConfig,
    identities: int,
    cluster: Cluster,
    samples: int | None = None,
    speed: Speed | None = None,
) -> Plan:
    """Predict a run on a training set of so many `identities` and `samples`."""
    run = RunFootprint(config, identities, cluster)
    memory = run.memory()
    head = sum(size for use, size in memory.items() if use.startswith("head"))
    advice = [*uneven_batch_advice(run), *memory_advice(run)]
    if not cluster.on_cpu:
        advice += small_batch_advice(config, cluster.gpus)
    if config.distill.teacher:
        advice.append("The teacher is not counted: leave room for its weights and one batch of inference.")
    steps = config.train.total_steps(samples) if samples else config.train.steps
    hours, basis = _hours(config, steps, speed) if steps and speed else (None, None)
    return Plan(
        identities, cluster.gpus, cluster.gpu_bytes, memory, head, sum(memory.values()), run.fits(),
        run.sent(), advice, run.host(samples or 0), run.checkpoint(), steps, hours,
        hours and hours * cluster.gpus, basis,
    )  # fmt: skip


def _hours(config: FaceConfig, steps: int, speed: Speed) -> tuple[float, str]:
    pace, basis = speed
    work = work_from(config, steps, 0)
    if len(pace.steps) == 1 and work.keys() != pace.steps.keys():
        basis += (
            f". Small crops and freezing speed up the network, taken as {pace.network_share:.0%} of a step"
        )
    return pace.seconds(config, range(steps), work) / 3600, basis
