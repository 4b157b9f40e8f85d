"""How deep the server keeps a queue whose jobs take turns.

A queue is first in, first out, so every job in it delays another tenant's. An empty one leaves
slots idle while the server hears of an end and sends the next job. So the queue gets a job for each
slot, and as many more as the fleet has lately finished in a fraction of a second.
"""

import hashlib
import math
from typing import Any, NamedTuple, Self

import msgspec

from broker_sched.model.job import is_name
from broker_sched.model.masking import mask

_SECONDS_AHEAD = 0.2
_MEMORY_SECONDS = 0.5
_MOST_AHEAD_PER_SLOT = 100
"""Bounds the wait if long jobs follow on very short ones."""
_MOST_AHEAD = 2000


class Pace(NamedTuple):
    """What the server remembers of one queue. Its fields are the columns of `fair_queues`."""

    queue: str
    in_flight: int = 0
    """How many jobs had their turn, and were queued or running, at the time `at`."""
    recent_ends: float = 0
    """A count in which each end fades with its age."""
    at: float = 0
    slots: int = 0
    counted_at: float = 0
    """When `slots` were counted."""

    def seen(self, in_flight: int, now: float) -> Self:
        """The pace after a look at the queue. The jobs that have left since count as ends."""
        fading = math.exp(-abs(now - self.at) / _MEMORY_SECONDS)
        ends = self.recent_ends * fading + max(self.in_flight - in_flight, 0)
        return self._replace(in_flight=in_flight, recent_ends=ends, at=now)

    @property
    def window(self) -> int:
        """How many jobs may be in flight."""
        slots = max(self.slots, 1)
        ahead = math.ceil(self.recent_ends / _MEMORY_SECONDS * _SECONDS_AHEAD)
        return slots + min(ahead, slots * _MOST_AHEAD_PER_SLOT, max(_MOST_AHEAD, slots))


def fair_key_of(value: Any, *, is_secret: bool) -> str:
    """The fair key for the JSON data that a job has at its task's `fair_by`.

    Lists and pages show a key as it is, so one that would tell a secret is a hash.
    """
    is_text = isinstance(value, str) and value
    text: str = value if is_text else msgspec.json.encode(value, order="sorted").decode()
    if is_secret or not is_name(text) or "\0" in text or mask(value) != value:
        return hashlib.sha256(text.encode()).hexdigest()[:32]
    return text
