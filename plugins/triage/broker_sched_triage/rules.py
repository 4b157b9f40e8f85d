"""What decides when the model does not."""

from broker_sched import Priority
from broker_sched_triage.decision import Advice
from broker_sched_triage.facts import Case

_SOON = 60
_LONG_WAIT = 600


def advise(case: Case, why: str) -> Advice:
    """`why` says what kept the model from it."""
    wait = case.load.wait() if case.load else None
    verdict, reason = _verdict(case, wait or 0)
    return Advice(verdict, case.default_priority, f"{reason} ({why})", wait, _warnings(case, wait))


def _verdict(case: Case, wait: float) -> tuple[str, str]:
    if case.deadline is not None:
        if case.deadline <= 0:
            return "NORMAL", "it expires before it can start"
        if case.deadline <= max(_SOON, 2 * wait):
            return "URGENT", f"its deadline is {case.deadline:.0f} s away"
    elif wait > _LONG_WAIT and case.default_priority <= Priority.MEDIUM:
        return "DEFER", f"it has no deadline, and the queue holds {wait:.0f} s of work"
    return "NORMAL", "nothing calls for another priority"


def _warnings(case: Case, wait: float | None) -> list[str]:
    load, deadline = case.load, case.deadline
    checks = {
        "the queue is paused": load and load.is_paused,
        "no worker serves the queue": load and not load.slots,
        "it may expire before it starts": deadline is not None and deadline <= (wait or 0),
    }
    return [warning for warning, applies in checks.items() if applies]
