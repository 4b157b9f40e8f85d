"""Reads a durable function's journal for users, with secrets masked."""

from broker_sched.model import codec
from broker_sched.model.journal import Entry
from broker_sched.model.masking import MASK, is_secret, mask, masked
from broker_sched.model.states import State
from broker_sched.model.status import JournalStep, Timeline
from broker_sched.model.times import moment
from broker_sched.protocol.requests import GetSteps, PickJob
from broker_sched.store.queries import entries, jobs, journals, signals
from broker_sched.store.sql import Connection


def page(connection: Connection, wanted: GetSteps) -> Timeline | None:
    """Returns None if there is no such job."""
    if (job := jobs.find(connection, PickJob(wanted.id))) is None:
        return None
    if (journal := journals.find(connection, job.id)) is None:
        return Timeline([], {}, None)
    start = max(int(wanted.cursor or 0), journal.first)
    found = entries.page(connection, journal.seq, start, wanted.limit)
    has_more = found and entries.page(connection, journal.seq, found[-1].position + 1, 1)
    return Timeline(
        steps=list(map(_step, found)),
        signals=signals.count_pending(connection, journal.seq),
        cursor=str(found[-1].position + 1) if has_more else None,
    )


def _step(entry: Entry) -> JournalStep:
    result = (
        mask(codec.decode(entry.value)) if entry.value and entry.state is State.SUCCEEDED else None
    )
    return JournalStep(
        kind=str(entry.kind),
        name=entry.name,
        occurrence=entry.occurrence,
        item=entry.item,
        state=entry.state,
        attempt=entry.attempt,
        started_at=moment(entry.started_at),
        finished_at=moment(entry.finished_at) if entry.finished_at else None,
        due_at=moment(entry.due_at) if entry.due_at else None,
        child_id=entry.child_id,
        result=MASK if result is not None and is_secret(entry.name) else result,
        error=entry.error and masked(entry.error),
    )
