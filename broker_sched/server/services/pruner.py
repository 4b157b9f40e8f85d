"""Removes old rows: final jobs and runs, statistics, workers, notices and the audit log."""

import asyncio
import functools
import logging
import time

from broker_sched.engine import notices, retention
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.protocol.notices import KEPT_SECONDS
from broker_sched.server.transactions import Transactions
from broker_sched.settings import Settings
from broker_sched.store.database import BadData, Database, until_available
from broker_sched.store.queries import audit, journals, stats, task_stats, tickets, turns, workers
from broker_sched.store.queries.notices import Subject
from broker_sched.store.sql import Connection

log = logging.getLogger("broker_sched.server")


async def prune_old_rows(
    database: Database, transactions: Transactions, settings: Settings
) -> None:
    pause = max(0.1, min(60, settings.retention / 2, settings.dead_retention / 2))
    while True:
        try:
            for state in FINAL_STATES:
                age = settings.dead_retention if state is State.FAILED else settings.retention
                await _prune_jobs(transactions, state, ended_before=time.time() - age)
            while await until_available(lambda: database.write(_prune_other_rows)):
                pass
            while await until_available(
                lambda: database.write(journals.remove_some_discarded, 1000)
            ):
                pass
        except BadData as error:
            log.error("old rows cannot be removed: %s", error)
        await asyncio.sleep(pause)


async def prune_and_repeat_notices(transactions: Transactions) -> None:
    """Run it anew on each connection, since the broker may have lost the stream of notices."""
    while True:
        after: Subject | None = ("", "")
        while after is not None:
            after = await until_available(
                functools.partial(transactions.run, notices.repeat, after)
            )
        await asyncio.sleep(KEPT_SECONDS / 4)


async def _prune_jobs(transactions: Transactions, state: State, ended_before: float) -> None:
    while await until_available(
        lambda: transactions.run(retention.remove_some_ended_before, state, ended_before)
    ):
        pass


def _prune_other_rows(connection: Connection) -> int:
    """Call it again until it returns zero."""
    now = time.time()
    workers.remove_before(connection, now - workers.KEPT_SECONDS)
    turns.remove_paces_before(connection, now - workers.KEPT_SECONDS)
    tickets.remove_before(connection, now)
    return (
        stats.remove_before(connection, now - stats.KEPT_SECONDS)
        + task_stats.remove_some_old(connection, now)
        + audit.remove_some_before(connection, now - audit.KEPT_SECONDS)
    )
