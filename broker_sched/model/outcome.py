"""How one attempt ended."""

import traceback

import msgspec

from broker_sched.model.states import Reason

_LONGEST_MESSAGE = 2_000
_LONGEST_TRACEBACK = 16_000


class Error(msgspec.Struct, omit_defaults=True, gc=False):
    type: str
    message: str
    traceback: str | None = None


class Progress(msgspec.Struct, omit_defaults=True, gc=False):
    done: float
    total: float | None = None
    message: str | None = None


class Outcome(msgspec.Struct, omit_defaults=True, gc=False):
    """A result as JSON, or else a reason and an error."""

    result: msgspec.Raw = msgspec.Raw()
    reason: Reason | None = None
    error: Error | None = None
    retry_after: float | None = None
    spends_retry: bool = True
    needs_newer_worker: bool = False
    """Whether a later version of the task may take the arguments that this one has refused."""
    items: "list[Outcome] | None" = None
    """For a batch, the outcome of each job. Without it, this one is theirs together."""
    is_shared: bool = False
    """Whether the job's whole batch has failed, so that its further attempts run by themselves."""
    suspension: str | None = None
    """A durable function has come to a wait. This is its `Suspension`, as JSON."""
    is_stale: bool = False
    """Whether another message carries the durable function on, so nothing is to be reported."""


def failure(reason: Reason, message: str) -> Outcome:
    """A failure that is no exception. Its error type is the reason, as in `TooLarge`."""
    kind = reason.title().replace("_", "")
    return Outcome(reason=reason, error=Error(kind, clip(message)))


def describe(error: BaseException) -> Error:
    """An exception as text. It works for any exception, also one whose `__str__` raises."""
    kind = clip(type(error).__name__, 200)
    try:
        message = str(error)
    except BaseException:
        message = f"<{kind} could not be printed>"
    try:
        trace = "".join(traceback.format_exception(error))
    except BaseException:
        trace = "".join(traceback.format_tb(error.__traceback__))
    return Error(kind, clip(message), clip(trace, _LONGEST_TRACEBACK))


def clip(text: str, length: int = _LONGEST_MESSAGE) -> str:
    """Cuts the middle out of a long text, and escapes what is not valid as UTF-8."""
    if len(text) > length:
        text = f"{text[: length // 2]} … {text[-length // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def storable(text: str, length: int) -> str:
    """Clips a text, and escapes the character NUL, which PostgreSQL cannot store."""
    return clip(text, length).replace("\0", "\\0")


CANCELLED = failure(Reason.CANCELLED, "it was cancelled")
EXPIRED = failure(Reason.EXPIRED, "it did not start before its expires_at")
