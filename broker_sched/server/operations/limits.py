"""The operations `limits.*`."""

import heapq

from broker_sched.engine import limit_changes
from broker_sched.model.errors import ConfigError, JobNotFound, RequestFailed, nearest
from broker_sched.model.limits import CONCURRENCY, RATE, Limit, Permit
from broker_sched.protocol.fleet import DeclaredLimit, LimitStatus
from broker_sched.protocol.requests import Limits, Nothing, PickByName, SetLimit
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import limits, workers


async def list_(context: Context, params: Nothing) -> Limits:
    return Limits(list((await _statuses(context)).values()))


async def set_(context: Context, params: SetLimit) -> LimitStatus:
    before = await _status(context, params.name)
    try:
        rate = params.rate and " ".join(params.rate.split())
        values = Limit(before.name, rate=rate, concurrency=params.concurrency)
    except ConfigError as error:
        raise RequestFailed(str(error)) from None
    for kind in (CONCURRENCY, RATE):
        if before.declared and getattr(values, kind) and not getattr(before.declared, kind):
            raise RequestFailed(
                f"limit {before.name!r} has no {kind} in the code, so its jobs ask for none: "
                "give it one there first",
                "conflict",
            )
    await context.transactions.run(limit_changes.change, before.name, values)
    given = {CONCURRENCY: values.concurrency, RATE: rate}
    changes = ", ".join(f"{kind} {value}" for kind, value in given.items() if value)
    await context.audit("set limit %r: %s", before.name, changes)
    return await _status(context, before.name)


async def reset(context: Context, params: PickByName) -> LimitStatus:
    before = await _status(context, params.name)
    rate = before.declared.rate if before.declared else None
    await context.transactions.run(limit_changes.change, before.name, None, rate)
    await context.audit("reset limit %r", before.name)
    return (await _statuses(context)).get(before.name) or LimitStatus(name=before.name)


async def _status(context: Context, name: str) -> LimitStatus:
    """A misspelt name must not look like a change that has worked."""
    known = await _statuses(context)
    if status := known.get(name.strip()):
        return status
    raise JobNotFound(f"no worker, server or job has the limit {name!r}{nearest(name, known)}")


async def _statuses(context: Context) -> dict[str, LimitStatus]:
    await context.try_to_catch_up()
    await context.try_to_hear_workers()
    changes = await context.database.read(limits.changes)
    use = await context.database.read(limits.use)
    # From the least to the most telling: the worker that started last has the newest code.
    declared = {name: _as_declared(name, needed) for name, needed in use.needed.items()}
    declared |= {each.name: each for each in context.limits}
    for beat in reversed(await context.database.read(workers.newest_first)):
        declared |= {each.name: each for each in beat.limits}

    statuses = {}
    for name in sorted({*declared, *changes, *use.holders}):
        in_code, changed = declared.get(name), changes.get(name)
        sources = [each for each in (changed, in_code) if each is not None]
        statuses[name] = LimitStatus(
            name=name,
            concurrency=next((each.concurrency for each in sources if each.concurrency), None),
            rate=next((each.rate for each in sources if each.rate), None),
            per=in_code.per if in_code else None,
            is_changed=changed is not None,
            declared=in_code,
            holding=len(use.holders[name]),
            holders=heapq.nsmallest(limits.MOST_HOLDERS, use.holders[name]),
            waiting=use.waiting[name],
        )
    return statuses


def _as_declared(name: str, needed: dict[str, Permit]) -> DeclaredLimit:
    concurrency, rate = needed.get(CONCURRENCY), needed.get(RATE)
    period = f"{rate.period:f}".rstrip("0").rstrip(".") if rate else None
    return DeclaredLimit(
        name,
        concurrency.count if concurrency else None,
        f"{rate.count}/{period}s" if rate else None,
    )
