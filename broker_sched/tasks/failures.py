"""What a task's exception means for its job."""

import contextlib
from collections.abc import Iterator

from broker_sched.model.outcome import Error, Outcome, clip, describe
from broker_sched.model.retry import Retry, RetryLater, Skip, SoftTimeout, gives_up_on
from broker_sched.model.states import Reason


def outcome_of(error: BaseException, policy: Retry) -> Outcome:
    """Of a group of exceptions, one that gives up decides, and else the longest `RetryLater`."""
    # Whatever an exception's class overrides, its job needs an outcome and its slot must free.
    with contextlib.suppress(Exception):
        members = list(_members(error, policy))
        if all(isinstance(member, Skip) for member in members):
            cause = describe(members[0]).message or "the task has skipped itself"
            return Outcome(reason=Reason.NOT_NEEDED, error=Error("Skip", cause))
        if final := [member for member in members if gives_up_on(policy, member)]:
            return Outcome(reason=Reason.NOT_RETRYABLE, error=_describe(final[0], error))
        if asking := [member for member in members if isinstance(member, RetryLater)]:
            longest = max(asking, key=lambda member: member.after)
            return Outcome(
                reason=Reason.EXCEPTION,
                error=_describe(longest, error),
                retry_after=RetryLater(longest.after).after,
                # A real failure beside it must not be repeated for ever.
                spends_retry=len(asking) < len(members) or any(m.spend_retry for m in asking),
            )
        if members[0] is not error:  # A group's own message names no cause.
            group, first = describe(error), describe(members[0])
            group.message = clip(f"{group.message}: {first.type}: {first.message}")
            return Outcome(reason=Reason.EXCEPTION, error=group)
    reason = Reason.TIMEOUT if isinstance(error, SoftTimeout) else Reason.EXCEPTION
    return Outcome(reason=reason, error=describe(error))


def _members(error: BaseException, policy: Retry) -> Iterator[BaseException]:
    """The exceptions in a group, as a task group raises it, unless the policy names groups."""
    named = (*policy.give_up_on, *policy.retry_on)  # type: ignore[misc]  # Both are tuples by now.
    groups = tuple(kind for kind in named if issubclass(kind, BaseExceptionGroup))
    if isinstance(error, BaseExceptionGroup) and not isinstance(error, groups):
        for member in error.exceptions:
            yield from _members(member, policy)
    else:
        yield error


def _describe(member: BaseException, raised: BaseException) -> Error:
    """The member's type and message, with the traceback of all that was raised."""
    described = describe(member)
    if member is not raised:
        described.traceback = describe(raised).traceback
    return described
