"""Every exception that the package raises on purpose."""

import difflib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from broker_sched.model.states import Reason

if TYPE_CHECKING:
    from broker_sched.model.status import JobStatus, RunStatus


class BrokerSchedError(Exception):
    """The base class of all our errors."""


class ConfigError(BrokerSchedError):
    """A setting, the app or the broker's set-up is wrong. Trying again will not help."""


class InvalidJob(BrokerSchedError, ValueError):
    """A job or its arguments break the contract."""

    def __init__(self, message: str, reason: Reason = Reason.INVALID_JOB) -> None:
        super().__init__(message)
        self.reason = reason


class BrokerUnavailable(BrokerSchedError):
    """The broker could not be reached. Nothing was submitted."""


class SubmitUnconfirmed(BrokerSchedError):
    """The broker did not confirm in time: the jobs in `ids` may or may not run."""

    def __init__(self, message: str, ids: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.ids = list(ids)


class BrokerBlocked(SubmitUnconfirmed):
    """A memory or disk alarm keeps the broker from confirming."""


class TooLargeForBroker(InvalidJob, SubmitUnconfirmed):
    """The broker refused the jobs in `ids` for their size, and took the others."""

    def __init__(self, message: str, ids: Sequence[str] = ()) -> None:
        super().__init__(message, Reason.TOO_LARGE)
        self.ids = list(ids)


class ServerUnavailable(BrokerSchedError):
    """No server answered a request in time."""


class RequestFailed(BrokerSchedError):
    """The server refused a request; `code` says why."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


class JobNotFound(RequestFailed):
    """The store has no such job, run or schedule: it was never there, or retention removed it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "not_found")


class ResultTimeout(BrokerSchedError, TimeoutError):
    """The job did not reach a final state in time. It may still run."""


class _NoResult(BrokerSchedError):
    def __init__(self, message: str, status: "JobStatus") -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.status)


class JobFailed(_NoResult):
    """The job was dead-lettered; `status` has the reason and the error."""


class JobCancelled(_NoResult):
    """The job was cancelled."""


class JobExpired(_NoResult):
    """The job expired before it could start."""


class JobSkipped(_NoResult):
    """The job was skipped."""


class RunFailed(BrokerSchedError):
    """A run ended as `failed` or `cancelled`; `status` has its steps."""

    def __init__(self, message: str, status: "RunStatus") -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.status)


class LossyValueWarning(UserWarning):
    """An argument will not arrive as it was given. The job is submitted all the same."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint to append to an error: the known name closest to this one, or all if they are few."""
    names = sorted(known)
    spellings = {known.lower(): known for known in names[:2000]}
    if close := difflib.get_close_matches(name[:100].lower(), spellings, n=1):
        return f"; did you mean {spellings[close[0]]!r}?"
    return f"; expected one of: {', '.join(names)}" if 0 < len(names) <= 20 else ""
