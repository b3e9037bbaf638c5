"""Times the parts of a training step."""

from collections import defaultdict, deque
from time import perf_counter

import torch

MARKS_UNREAD = 64  # several steps' worth, which the device has long passed


class Stopwatch:
    """Charges all time to one part after another. On a GPU it records events, so it never stalls."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._marks: deque[tuple[str, float | torch.cuda.Event]] = deque()
        self._spent: dict[str, float] = defaultdict(float)

    def switch(self, part: str) -> None:
        mark = self._stream.record_event(torch.cuda.Event(enable_timing=True)) if self._stream else None
        self._marks.append((part, mark or perf_counter()))
        self._read(leave=MARKS_UNREAD)

    def take(self) -> dict[str, float]:
        """Return the seconds of each part since the last call."""
        if self._marks:
            self.switch(self._marks[-1][0])
            self._read(leave=1)
        spent, self._spent = dict(self._spent), defaultdict(float)
        return spent

    def _read(self, leave: int) -> None:
        while len(self._marks) > leave:
            (part, start), (_, end) = self._marks.popleft(), self._marks[0]
            if isinstance(start, float) or isinstance(end, float):
                self._spent[part] += end - start  # type: ignore[operator]
            else:
                end.synchronize()
                self._spent[part] += start.elapsed_time(end) / 1000
