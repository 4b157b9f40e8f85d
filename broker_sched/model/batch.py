"""Batches: one call of a function for many jobs."""

from dataclasses import dataclass
from datetime import timedelta

from broker_sched.model.errors import ConfigError
from broker_sched.model.outcome import Outcome
from broker_sched.model.states import Reason
from broker_sched.model.times import to_seconds

LARGEST_BATCH = 1000
LONGEST_BATCH_WAIT = 600

_FINAL_REASONS = {Reason.NOT_RETRYABLE, Reason.NOT_NEEDED}
_ONE_JOB_MAY_CAUSE = {Reason.EXCEPTION, Reason.TIMEOUT, Reason.CRASHED, *_FINAL_REASONS}


@dataclass(frozen=True)
class Batch:
    """The function gets a list with the one argument of each of up to `size` jobs.

    A worker starts a smaller batch once its first job has waited for `wait` seconds.
    """

    size: int
    wait: float | timedelta = 1.0

    def __post_init__(self) -> None:
        if type(self.size) is not int or not 1 <= self.size <= LARGEST_BATCH:
            raise ConfigError(f"a batch's size is 1 to {LARGEST_BATCH:,}, not {self.size!r}")
        try:
            seconds = to_seconds(self.wait)
        except ValueError:
            seconds = None
        if not isinstance(seconds, int | float) or not 0 <= seconds <= LONGEST_BATCH_WAIT:
            raise ConfigError(
                f"a batch's wait is 0 to {LONGEST_BATCH_WAIT} seconds, not {self.wait!r}"
            )
        object.__setattr__(self, "wait", seconds)


def outcome_of_each(outcome: Outcome, count: int) -> list[Outcome]:
    """What the outcome of a call means for each of its jobs.

    If the whole call fails, nobody knows which job is to blame. So each gets another attempt, by
    itself and with no retry spent.
    """
    if outcome.items is not None:
        return outcome.items
    if count > 1 and outcome.reason in _ONE_JOB_MAY_CAUSE and outcome.retry_after is None:
        reason = Reason.EXCEPTION if outcome.reason in _FINAL_REASONS else outcome.reason
        outcome = Outcome(reason=reason, error=outcome.error, spends_retry=False, is_shared=True)
    return [outcome] * count
