"""A run as one trace: a span for the run, and links from each step to its parents."""

from typing import Any

import sqlalchemy as sa

from broker_sched.amqp.forwarding import pack_properties
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import workflow
from broker_sched.model.states import State
from broker_sched.protocol.headers import MOST_LINKS, JobHeaders, span_id
from broker_sched.protocol.message import JSON
from broker_sched.store.schema import jobs
from broker_sched.store.sql import Row, among, each

_parents = sa.select(jobs.c.step, jobs.c.traceparent, jobs.c.worker).where(among(jobs.c.id))
_items = sa.select(jobs.c.traceparent).limit(MOST_LINKS)
_items = _items.where(
    jobs.c.run_id == sa.bindparam("run"),
    jobs.c.state.in_([str(State.SUCCEEDED), str(State.FAILED)]),
    among(jobs.c.step),
    jobs.c.item >= 0,
)


def begin(turn: UnitOfWork, name: str, parent: str | None) -> dict[str, Any]:
    """Columns for the run. A server that does not trace still passes its caller's trace on."""
    if turn.spans is None:
        return {"traceparent": parent, "traced_from": None, "traced_at": None}
    own = turn.spans.reserve_run(name, parent)
    return {"traceparent": own, "traced_from": parent, "traced_at": turn.now}


def links(turn: UnitOfWork, run: Row, step: workflow.Step) -> bytes | None:
    """Properties for a step's jobs. A parent that fanned out stands for its items."""
    if run.traceparent is None or not (names := workflow.parents_of(step)):
        return None
    ids = [workflow.job_id(run.id, name) for name in names[:MOST_LINKS]]
    parents = each(turn.connection, _parents, ids)
    gathered = [row.step for row in parents if row.worker is None]
    found = (*parents, *each(turn.connection, _items, gathered, run=run.id))
    spans = [r.traceparent for r in found if r.traceparent not in (None, run.traceparent)]
    marks = JobHeaders(links=",".join(map(span_id, spans[:MOST_LINKS])))
    return pack_properties({"content_type": JSON, "headers": marks.to_amqp()})
