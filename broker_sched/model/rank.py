"""Orders what the server hears about a job, since reports arrive in any order and may repeat.

A job's rank is its generation, its attempt and its phase within that attempt. A report replaces
the job's row only if it has a higher rank.
"""

from typing import NamedTuple

PHASE_UNRELEASED = 0
"""The server has not released this attempt, and no worker has reported on it."""
PHASE_ENDED = 2**62
PHASE_DEAD_LETTER = PHASE_ENDED - 1
"""Just below the event that ended the attempt, because only that event has the traceback."""

_PHASES_PER_RESTART = 2**31


class Rank(NamedTuple):
    generation: int
    attempt: int
    phase: int


def phase_of_restart(restarts: int) -> int:
    """The first phase of an attempt that has gone back to a queue or the store this often."""
    return restarts * _PHASES_PER_RESTART


def restarts_in(phase: int) -> int:
    """The inverse of `phase_of_restart`."""
    return phase // _PHASES_PER_RESTART


def has_ended(phase: int) -> bool:
    """Whether the attempt is known to be over. A provisional cancel does not prove that."""
    return phase >= PHASE_DEAD_LETTER
