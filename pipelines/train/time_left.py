"""The time that a run has left, and whether that fits its SLURM allocation."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean, median
from time import monotonic

from ..checkpoints.checkpoint import Progress
from .duration import USUAL_NETWORK_SHARE, Pace, in_words, work_at, work_from
from .schedule import Schedule
from .settings import RunConfig

WARM_UP_STEPS = 3  # at a start and at a new side, they wait for the loader, the compiler or cuDNN's search
RECENT_STEPS = 300
OUTLIER = 20  # times the median. Such a step has met an outage, which will not come again at that rate
STEP_PARTS = "data", "backbone", "head", "waiting"


class TimeLeft:
    """Times the steps, validations and saves of one attempt, and projects them over the rest of the run."""

    def __init__(
        self, config: RunConfig, schedule: Schedule, progress: Progress, allocation: float | None
    ) -> None:
        """`allocation` has the seconds that SLURM still allows, and the caller advances `progress`."""
        self._config, self._schedule, self._progress = config, schedule, progress
        self._last = self._described = monotonic()
        self._deadline = None if allocation is None else self._last + allocation
        self._steps: dict[float, deque[float]] = defaultdict(lambda: deque(maxlen=RECENT_STEPS))
        self._work, self._steps_at_work = self._coming_work(), 0
        self._pauses = {"validation": 0.0, "save": 0.0}
        self._network_share, self._is_warm = USUAL_NETWORK_SHARE, False
        self.text = ""
        """The latest estimate in words, which any thread may read. It is empty until there is one."""

    def step(self) -> None:
        """Note that a step has ended."""
        before, self._last = self._last, monotonic()
        self._steps_at_work += 1
        if self._steps_at_work > WARM_UP_STEPS:
            self._steps[self._work].append(self._last - before)
        if (work := self._coming_work()) != self._work:
            self._work, self._steps_at_work = work, 0
        if not self.text or self._last - self._described >= 1:
            self.describe()

    @contextmanager
    def pause(self, kind: str) -> Iterator[None]:
        """Time a `validation` or a `save`, apart from the steps. The latest stands for those to come."""
        started = monotonic()
        yield
        self._pauses[kind] = monotonic() - started
        self._last += self._pauses[kind]

    def note_parts(self, seconds: Mapping[str, float]) -> None:
        """Learn the network's share of a step from the stopwatch's parts since the last call."""
        if self._is_warm and seconds.get("backbone"):
            self._network_share = seconds["backbone"] / sum(seconds.get(part, 0) for part in STEP_PARTS)
        self._is_warm = self._steps_at_work >= WARM_UP_STEPS

    def seconds(self) -> float | None:
        """Return the seconds to the last step, or None before any step is timed and after the last."""
        schedule, progress = self._schedule, self._progress
        left = schedule.steps_left(progress, self._config.train.batch)
        if not self._steps or left <= 0:
            return None
        steps = {work: _usual(seconds) for work, seconds in self._steps.items()}
        work = work_from(self._config, schedule.length, schedule.position(progress))
        pace = Pace(steps, self._network_share, **self._pauses)
        return pace.seconds(self._config, range(progress.step, progress.step + left), work)

    def describe(self) -> str:
        """Bring `text` up to date, and return it."""
        self._described, left = monotonic(), self.seconds()
        text = "" if left is None else f"{in_words(left)} left"
        if left is not None and self._deadline is not None:
            over = self._described + left - self._deadline
            text += f", {in_words(over)} past the allocation" if over > 0 else ", fits the allocation"
        self.text = text
        return text

    def _coming_work(self) -> float:
        return work_at(self._config, self._schedule.length, self._schedule.position(self._progress))


def _usual(seconds: deque[float]) -> float:
    """Return the mean without outliers. A median would miss the waits for data that come every few steps."""
    limit = OUTLIER * median(seconds)
    return fmean(each for each in seconds if each <= limit)
