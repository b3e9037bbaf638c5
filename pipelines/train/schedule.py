"""How long a run is and how far it has come, by the samples consumed, so that its batch size may change."""

import math
from dataclasses import dataclass

from ..checkpoints.checkpoint import Progress
from .settings import TrainSettings


@dataclass(frozen=True)
class Schedule:
    """A run's length. Every setting that counts steps counts those of the batch that it began with."""

    batch: int
    length: int
    """In steps of `batch`."""
    samples: int
    """The run ends with the step that reaches this many samples."""

    @classmethod
    def of(cls, settings: TrainSettings, samples_per_epoch: int, progress: Progress) -> "Schedule":
        batch = progress.schedule_batch or settings.batch
        length = settings.model_copy(update={"batch": batch}).total_steps(samples_per_epoch)
        asked = length * batch if settings.steps else math.ceil(settings.epochs * samples_per_epoch)
        if progress.ended_early and settings.is_out_of_patience(progress.stale):
            return cls(batch, length, progress.samples + progress.schedule_offset)
        return cls(batch, length, min(length * batch, asked))

    def position(self, progress: Progress) -> float:
        """Return how far a run is, in steps of `batch`. That is `progress.step` until the batch changes."""
        return (progress.samples + progress.schedule_offset) / self.batch

    def rate_of_step_to(self, position: float, settings: TrainSettings) -> float:
        """Return the learning rate of the step that ends at `position`, or at the end if that is sooner."""
        return settings.learning_rate(
            max(0, min(position, self.length) - settings.batch / self.batch), self.length
        )

    def steps_left(self, progress: Progress, batch: int) -> int:
        """Return the steps of `batch` that remain. The count is negative for a run that is past its end."""
        return -((progress.samples + progress.schedule_offset - self.samples) // batch)
