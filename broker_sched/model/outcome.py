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


CANCELLED = failure(Reason.CANCELLED, "it was cancelled")
EXPIRED = failure(Reason.EXPIRED, "it did not start before its expires_at")
