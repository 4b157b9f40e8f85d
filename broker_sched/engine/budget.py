"""How much a unit of work may still do before it leaves the rest to a later one."""

import time

from broker_sched.settings import MIB


class Budget:
    """Loops do one slice at a time, and look at the budget between two slices.

    The time counts from the first look, so what a unit of work has to do in any case is free.
    """

    def __init__(
        self, *, slice_rows: int = 250, rows: int = 2000, size: int = 4 * MIB, seconds: float = 0.04
    ) -> None:
        self.slice_rows = slice_rows
        self.slice_bytes = size
        self.is_touched = False
        self._rows = rows
        self._bytes = size
        self._seconds = seconds
        self._deadline: float | None = None

    def spend(self, rows: int, size: int = 0) -> None:
        self.is_touched = True
        self._rows -= rows
        self._bytes -= size

    @property
    def is_spent(self) -> bool:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._seconds
        return self._rows <= 0 or self._bytes <= 0 or time.monotonic() > self._deadline
