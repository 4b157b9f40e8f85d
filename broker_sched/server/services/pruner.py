"""Removes old rows: final jobs and runs, statistics, workers and notices."""

import asyncio
import time

from broker_sched.engine import notices
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.protocol.notices import KEPT_SECONDS
from broker_sched.server.transactions import Transactions
from broker_sched.settings import Settings
from broker_sched.store.database import Database, until_available
from broker_sched.store.queries import retention, stats, workers
from broker_sched.store.sql import Connection


async def prune_old_rows(database: Database, settings: Settings) -> None:
    pause = max(0.1, min(60, settings.retention / 2, settings.dead_retention / 2))
    while True:
        for state in FINAL_STATES:
            age = settings.dead_retention if state is State.FAILED else settings.retention
            await _prune_jobs(database, state, ended_before=time.time() - age)
        await until_available(lambda: database.write(_prune_stats_and_workers))
        await asyncio.sleep(pause)


async def prune_and_repeat_notices(transactions: Transactions) -> None:
    while True:
        await until_available(lambda: transactions.run(notices.repeat))
        await asyncio.sleep(KEPT_SECONDS / 4)


async def _prune_jobs(database: Database, state: State, ended_before: float) -> None:
    while await until_available(
        lambda: database.write(retention.remove_some_ended_before, state, ended_before)
    ):
        pass


def _prune_stats_and_workers(connection: Connection) -> None:
    stats.remove_before(connection, time.time() - stats.KEPT_SECONDS)
    workers.remove_before(connection, time.time() - workers.KEPT_SECONDS)
