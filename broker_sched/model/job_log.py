"""The lines that a task has logged since it started, up to a fixed size."""

import collections
import threading
from typing import Annotated

import msgspec

from broker_sched.model import codec

FIRST_BYTES = 8 * 1024
LAST_BYTES = 24 * 1024
LONGEST_LINE = 4000


class Line(msgspec.Struct, gc=False):
    at: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    level: str
    logger: str
    message: str


class Log(msgspec.Struct, gc=False):
    """The first lines and the last. Those in between are only counted."""

    first: list[Line]
    omitted: Annotated[int, msgspec.Meta(ge=0, le=2**53)]
    last: list[Line]

    @property
    def written(self) -> int:
        return len(self.first) + self.omitted + len(self.last)


class LogBuffer:
    """Collects a `Log`. Any thread may call it."""

    def __init__(self) -> None:
        self.written = 0
        self._lock = threading.RLock()  # A finalizer may log, in the midst of `add`.
        self._first: list[Line] = []
        self._last: collections.deque[tuple[Line, int]] = collections.deque()
        self._total_bytes = self._last_bytes = 0

    def add(self, line: Line) -> None:
        size = len(codec.encode(line))
        with self._lock:
            self.written += 1
            self._total_bytes += size
            if self._total_bytes <= FIRST_BYTES:
                self._first.append(line)
                return
            self._last.append((line, size))
            self._last_bytes += size
            while self._last_bytes > LAST_BYTES and len(self._last) > 1:
                self._last_bytes -= self._last.popleft()[1]

    @property
    def size(self) -> int:
        """About how many bytes its `Log` takes as JSON."""
        return min(self._total_bytes, FIRST_BYTES + LAST_BYTES)

    def snapshot(self) -> Log:
        with self._lock:
            omitted = self.written - len(self._first) - len(self._last)
            return Log(list(self._first), omitted, [line for line, _ in self._last])
