"""What `svface plan` reports: a run's memory and traffic on each GPU, and what to change."""

from dataclasses import dataclass

from ..recognize.advice import memory_advice, uneven_batch_advice
from ..recognize.batch_advice import small_batch_advice
from ..recognize.config import FaceConfig
from ..recognize.footprint import GIB, Cluster, RunFootprint

__all__ = ["GIB", "Cluster", "Plan", "plan"]


@dataclass(frozen=True)
class Plan:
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


def plan(config: FaceConfig, identities: int, cluster: Cluster) -> Plan:
    run = RunFootprint(config, identities, cluster)
    memory = run.memory()
    head = sum(size for use, size in memory.items() if use.startswith("head"))
    advice = [*uneven_batch_advice(run), *memory_advice(run)]
    if not cluster.on_cpu:
        advice += small_batch_advice(config, cluster.gpus)
    if config.distill.teacher:
        advice.append("The teacher is not counted: leave room for its weights and one batch of inference.")
    return Plan(
        identities, cluster.gpus, cluster.gpu_bytes, memory, head, sum(memory.values()), run.fits(),
        run.sent(), advice,
    )  # fmt: skip
