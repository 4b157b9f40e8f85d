"""The operations `journals.*`, with which a worker gets a durable function's journal."""

from broker_sched.engine import journals
from broker_sched.model.journal import Entry
from broker_sched.protocol.requests import ClaimJournals, Entries, Grants, ReadJournal
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import entries
from broker_sched.store.queries import journals as stored_journals
from broker_sched.store.sql import Connection


async def claim(context: Context, params: ClaimJournals) -> Grants:
    if params.catches_up:
        await context.catch_up_or_refuse()
    return Grants(
        await context.transactions.run(
            journals.claim, params.claims, is_caught_up=params.catches_up
        )
    )


async def read(context: Context, params: ReadJournal) -> Entries:
    def read_page(connection: Connection) -> list[Entry]:
        journal = stored_journals.find(connection, params.id)
        return entries.page(connection, journal.seq, params.position) if journal else []

    return Entries(await context.database.read(read_page))
