"""What a run tells those who watch it: a callback, and the trackers of `log.to`."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from ..runtime.job import Job


@dataclass(frozen=True)
class Event:
    """A logged step, a validation or a complete save."""

    kind: Literal["step", "validation", "save"]
    step: int
    metrics: dict[str, Any] = field(default_factory=dict)
    """A step's line of metrics.jsonl, or a validation's score for each set."""
    checkpoint: Path | None = None
    """The folder of a save, which is complete."""


Callback = Callable[[Event], object]


class Events:
    """A queue that gives a run's events to rank 0's callbacks, in order and in the training thread."""

    def __init__(self, callbacks: Sequence[Callback], job: "Job") -> None:
        self._callbacks, self._job = callbacks, job
        self._waiting: deque[Event] = deque()

    def add(self, event: Event) -> None:
        """Queue an event on rank 0. Any thread may call it."""
        if self._job.is_main:
            self._waiting.append(event)

    def deliver(self) -> None:
        """Give the queued events to the callbacks.

        All ranks call it, so that an error in a callback ends them together and they can still save.
        """
        with self._job.failing_together():
            while self._waiting:
                event = self._waiting.popleft()
                if event.checkpoint and not event.checkpoint.exists():  # the save at a stop has replaced it
                    continue
                for callback in self._callbacks:
                    callback(event)
