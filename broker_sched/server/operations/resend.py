"""The operation `jobs.resend`.

A queue cannot be searched, but if it is empty, then the jobs that the store expects there are lost.
"""

import asyncio
import time
from collections.abc import Collection

from msgspec.structs import replace

from broker_sched.engine.bulk import CHUNK_SIZE
from broker_sched.engine.resend import resend_some
from broker_sched.model import codec
from broker_sched.model.states import Reason, State
from broker_sched.protocol.fleet import HEARTBEAT_SECONDS
from broker_sched.protocol.requests import Changed, ResendJobs
from broker_sched.server.operations import bulk
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import lost_jobs, search, workers
from broker_sched.store.sql import chunks

# A worker starts or hands back what it has fetched within about a second, unless it is for a batch.
_WATCH_SECONDS = 2


async def resend_lost(context: Context, params: ResendJobs) -> Changed:
    await context.catch_up_or_refuse()
    params = await context.database.read(search.with_holders, params)
    now = time.time()
    expected = await context.database.read_slowly(
        lambda connection: lost_jobs.expected_in_queues(connection, params, now)
    )
    queues = expected.keys() if params.force else await _empty_queues(context, expected)
    gathering = set() if params.force else await _gathering_in(context, queues)
    await context.catch_up_or_refuse()
    total = 0
    for queue in queues:
        for chunk in chunks(expected[queue].items(), CHUNK_SIZE):
            rows = await context.database.read(lost_jobs.unchanged_since, dict(chunk))
            snapshot = {
                row.seq: expected[queue][row.seq] for row in rows if row.id not in gathering
            }
            if params.dry_run:
                total += len(snapshot)
                continue
            while count := await context.transactions.run(resend_some, snapshot):
                total += count
    if params.reason in (None, Reason.LOST):  # Those that the rescuer has ended already.
        ended = replace(params, reason=str(Reason.LOST))
        total += (
            await bulk.change_all(context, bulk.REPLAY, ended, [State.FAILED], logs=False)
        ).count
    if not params.dry_run:
        await context.audit(
            "jobs resent: %d, matching %.500s", total, codec.encode(params).decode()
        )
    return Changed(total)


async def _empty_queues(context: Context, queues: Collection[str]) -> list[str]:
    """The queues that the broker shows as empty now, and again a little later."""
    for pause in (_WATCH_SECONDS, 0):
        depths = await context.depths(map(context.names.queue, queues))
        queues = [queue for queue in queues if depths.get(context.names.queue(queue)) == 0]
        await asyncio.sleep(pause if queues else 0)
    return list(queues)


async def _gathering_in(context: Context, queues: Collection[str]) -> set[str]:
    """The ids of the jobs that wait in a worker for a batch, by heartbeats from after the watch."""
    fleet = await context.database.read(workers.live, time.time())
    if not any(beat.gathering is not None and set(queues) & set(beat.queues) for beat in fleet):
        return set()
    await asyncio.sleep(HEARTBEAT_SECONDS - _WATCH_SECONDS + 1)
    await context.try_to_hear_workers()
    fleet = await context.database.read(workers.live, time.time())
    return {job_id for beat in fleet for job_id in beat.gathering or ()}
