"""How a rank's work shows the launcher that it has not hung."""

from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeat:
    """A rank's signs of life.

    Outside `timed`, a rank is alive for as long as it computes or uses the disk, so it may take hours.
    """

    def __init__(self) -> None:
        self.beats = 0
        self.is_timed = False

    @contextmanager
    def timed(self, timed: bool = True) -> Iterator[None]:
        """Mark a stretch, such as a step, in which only its start and end are signs of life.

        Being busy proves nothing there: a rank that waits for its GPU spins. `timed=False` lifts that
        for a part of the stretch, such as compiling.
        """
        before, self.is_timed = self.is_timed, timed
        self.beats += 1
        try:
            yield
        finally:
            self.beats += 1
            self.is_timed = before
