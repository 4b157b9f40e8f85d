"""Where a job can be, and why an attempt did not succeed."""

from enum import StrEnum


class State(StrEnum):
    SCHEDULED = "scheduled"
    WAITING = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    RETRYING = "retrying"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"
    EXPIRED = "expired"

    @property
    def is_final(self) -> bool:
        return self in FINAL_STATES


FINAL_STATES = frozenset(
    {State.SUCCEEDED, State.FAILED, State.CANCELLED, State.SKIPPED, State.EXPIRED}
)
UNFINISHED_STATES = tuple(state for state in State if not state.is_final)


class Reason(StrEnum):
    """The `reason` codes. Readers keep them as text, because later versions may add more."""

    EXCEPTION = "exception"
    NOT_RETRYABLE = "not_retryable"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    INVALID_RESULT = "invalid_result"
    INVALID_ARGUMENTS = "invalid_arguments"
    INVALID_JOB = "invalid_job"
    UNREADABLE = "unreadable"
    TOO_LARGE = "too_large"
    UNKNOWN_TASK = "unknown_task"
    UNROUTABLE = "unroutable"
    REJECTED = "rejected"
    EXPIRED = "expired"
    CANCELLED = "cancelled"
    ITEM_FAILED = "item_failed"
    UPSTREAM_FAILED = "upstream_failed"
    NOT_NEEDED = "not_needed"
    OVERLAP = "overlap"
    LOST = "lost"


RETRIED_REASONS = frozenset({Reason.EXCEPTION, Reason.TIMEOUT, Reason.CRASHED})
