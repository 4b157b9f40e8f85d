"""The operations `audit.*`."""

from broker_sched.protocol.requests import AuditPage, ListAudit
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import audit


async def list_(context: Context, params: ListAudit) -> AuditPage:
    return await context.database.read(audit.page, params)
