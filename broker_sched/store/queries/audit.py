"""The audit log: what operators have changed, and what the rescuer has repaired."""

import time

import sqlalchemy as sa

from broker_sched.model.masking import mask_text
from broker_sched.model.outcome import storable
from broker_sched.model.times import moment
from broker_sched.protocol.requests import AuditEntry, AuditPage, ListAudit
from broker_sched.store.schema import audit_log
from broker_sched.store.sql import Connection

KEPT_SECONDS = 90 * 86_400

_LONGEST_TEXT = 4000
_REMOVED_AT_ONCE = 1000


def add(connection: Connection, source: str, change: str, *, is_repair: bool = False) -> None:
    row = {
        "source": storable(mask_text(source), _LONGEST_TEXT),
        "change": storable(mask_text(change), _LONGEST_TEXT),
        "is_repair": is_repair,
        "at": time.time(),
    }
    connection.execute(audit_log.insert(), row)


def page(connection: Connection, wanted: ListAudit) -> AuditPage:
    """A page of entries, newest first."""
    query = audit_log.select().where(audit_log.c.is_repair == wanted.repairs)
    if wanted.cursor is not None:
        query = query.where(audit_log.c.seq < int(wanted.cursor))
    rows = connection.execute(query.order_by(audit_log.c.seq.desc()).limit(wanted.limit + 1)).all()
    entries = [
        AuditEntry(str(row.seq), moment(row.at), row.source, row.change)
        for row in rows[: wanted.limit]
    ]
    return AuditPage(entries, entries[-1].id if len(rows) > wanted.limit else None)


def remove_some_before(connection: Connection, when: float) -> int:
    """Call it again until it returns zero."""
    oldest = sa.select(audit_log.c.seq).order_by(audit_log.c.seq).limit(_REMOVED_AT_ONCE)
    old = audit_log.c.seq.in_(oldest.correlate(None)), audit_log.c.at < when
    return connection.execute(audit_log.delete().where(*old)).rowcount
