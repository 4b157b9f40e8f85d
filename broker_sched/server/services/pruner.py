"""Removes final jobs and runs once they are old, and repeats the notices that still matter."""

import asyncio
import functools
import time

import sqlalchemy as sa

from broker_sched.engine.bulk import remove_if_ended_before
from broker_sched.engine.cancel import repeat_notices
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.protocol.notices import KEPT_SECONDS
from broker_sched.server.patience import patiently
from broker_sched.server.transactions import Transactions
from broker_sched.settings import Settings
from broker_sched.store.database import Database
from broker_sched.store.queries import stats, workers


async def remove_old_jobs(database: Database, settings: Settings) -> None:
    while True:
        for state in FINAL_STATES:
            age = settings.dead_retention if state is State.FAILED else settings.retention
            chunk = functools.partial(
                database.write, remove_if_ended_before, state, time.time() - age
            )
            while await patiently(chunk):
                pass
        await patiently(lambda: database.write(_remove_old_figures))
        await asyncio.sleep(max(0.1, min(60, settings.retention / 2, settings.dead_retention / 2)))


def _remove_old_figures(connection: sa.Connection) -> None:
    stats.remove_before(connection, time.time() - stats.KEPT_SECONDS)
    workers.remove_before(connection, time.time() - workers.KEPT_SECONDS)


async def keep_notices(transactions: Transactions) -> None:
    while True:
        await patiently(lambda: transactions.run(repeat_notices))
        await asyncio.sleep(KEPT_SECONDS / 4)
