"""Changes a limit while its jobs run and wait.

Jobs keep the values of the code that submitted them. `limits.grant` puts a stored change in their
place, so a change only has to make the permits that are held, and the jobs that wait, follow it.
"""

import msgspec

from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model.continuation import LIMIT, Continuation, Kind, subject
from broker_sched.model.limits import Limit, permits_of
from broker_sched.store.queries import limits

_MOST_KEYS = 25


class _Rest(msgspec.Struct):
    after_key: str
    declared_rate: str | None


def change(
    work: UnitOfWork, name: str, values: Limit | None, declared_rate: str | None = None
) -> None:
    """Sets those of a limit's values that are given. With None, the code's values hold again."""
    if values is None:
        limits.remove_change(work.connection, name)
    else:
        limits.save_change(work.connection, values)
    rest = codec.encode(_Rest("", declared_rate))
    work.todo.append(Continuation(subject=subject(LIMIT, name), kind=Kind.APPLY_LIMIT, data=rest))


def apply_to_keys(work: UnitOfWork, continuation: Continuation) -> None:
    """A limit with `per` has a key for each value, so they are taken in slices."""
    work.require_exclusive()  # Or a server that is granting could still hand out the old period.
    name, rest = continuation.name, msgspec.json.decode(continuation.data, type=_Rest)
    changed = limits.changes(work.connection, [name]).get(name)
    rate = (changed and changed.rate) or rest.declared_rate
    period = permits_of(Limit(name, rate=rate), None)[0].period if rate else None
    keys = limits.keys_in_use(work.connection, name, rest.after_key, _MOST_KEYS)
    for index, key in enumerate(keys, 1):
        # Or the permits of "100/d" would keep "10/s" from starting for a day.
        if period is not None and (count := limits.set_period(work.connection, key, period)):
            work.budget.spend(count)
            work.wake_clock_at(work.now)
        work.note_changed_limit(key)
        if index == _MOST_KEYS or work.budget.is_spent:
            work.todo.append(continuation.then(data=codec.encode(_Rest(key, rest.declared_rate))))
            return
