"""Fixed rules, which advise on a job when the model does not."""

from broker_sched import Priority
from broker_sched_triage.decision import Advice
from broker_sched_triage.facts import JobFacts

_SOON = 60
_LONG_WAIT = 600


def advise(facts: JobFacts, why: str) -> Advice:
    """Advises by the rules. `why` says why the model was not used, and joins the reason."""
    wait = facts.load.wait() if facts.load else None
    verdict, reason = _verdict(facts, wait or 0)
    return Advice(
        verdict, facts.default_priority, f"{reason} ({why})", wait, _warnings(facts, wait)
    )


def is_urgent(facts: JobFacts) -> bool:
    return advise(facts, "").verdict == "URGENT"


def _verdict(facts: JobFacts, wait: float) -> tuple[str, str]:
    if facts.deadline is not None:
        if facts.deadline <= 0:
            return "NORMAL", "it expires before it can start"
        if facts.deadline <= max(_SOON, 2 * wait):
            return "URGENT", f"its deadline is {facts.deadline:.0f} s away"
    elif wait > _LONG_WAIT and facts.default_priority <= Priority.MEDIUM:
        return "DEFER", f"it has no deadline, and the queue holds {wait:.0f} s of work"
    return "NORMAL", "nothing calls for another priority"


def _warnings(facts: JobFacts, wait: float | None) -> list[str]:
    warnings = []
    if facts.load and facts.load.is_paused:
        warnings.append("the queue is paused")
    if facts.load and not facts.load.slots:
        warnings.append("no worker serves the queue")
    if facts.deadline is not None and facts.deadline <= (wait or 0):
        warnings.append("it may expire before it starts")
    return warnings
