"""Finds the jobs, permits, runs and schedules that nothing will move, and repairs them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.engine import broadcasts, rescue
from broker_sched.engine.bulk import CHUNK_SIZE
from broker_sched.engine.rescue import Repair
from broker_sched.loops import all_of
from broker_sched.model.broadcast import INBOX
from broker_sched.protocol.fleet import HEARTBEAT_SECONDS, LOST_AFTER
from broker_sched.server.operations.context import Context
from broker_sched.server.rescuer import broker_marker
from broker_sched.server.rescuer.loss_watch import LossWatch
from broker_sched.store.database import StoreUnavailable
from broker_sched.store.queries import audit, lost_jobs, shards, stuck, workers
from broker_sched.store.sql import Connection, chunks

log = logging.getLogger("broker_sched.server")

_PAUSE = 5
_PAUSE_PER_SECOND_OF_SEARCH = 20
_RETRY_GRACE = 600
"""A quorum queue that could not pass a retry on tries again only every three minutes.

Its second try may meet another fault, such as a node that is down.
"""
_MOST_WATCHED = 100_000
_MOST_QUEUES = 1000

_MEANINGS = {
    Repair.RESENT_JOB: "jobs sent again, since the broker was wiped",
    Repair.RESENT_FUNCTION: "durable functions sent again, since their only message was dropped",
    Repair.LOST_JOB: "jobs ended as lost, since no queue or worker has them (see `dead list`)",
    Repair.CONFIRMED_CANCEL: "cancels made final, since no queue or worker has their jobs",
    Repair.UNHELD_JOB: "running jobs now shown as queued, since their worker does not have them",
    Repair.ORPHANED_SHARD: "shards of broadcasts ended, since their worker is gone",
    Repair.UNDELIVERED_SHARD: "shards of broadcasts sent again, since their worker lacks them",
    Repair.LEAKED_PERMIT: "permits freed, since their attempts are over",
    Repair.IDLE_LIMIT: "limits served again, since jobs waited beside free permits",
    Repair.MISSING_WAIT_QUEUE: "wait queues made anew",
    Repair.MISSING_TIMER: "scheduled jobs given their timers again",
    Repair.IDLE_RUN: "runs moved on, since none of their jobs was on its way",
    Repair.ENDED_TICK: "ticks ended, since their jobs are over",
    Repair.IDLE_SCHEDULE: "schedules given a next time",
    Repair.FORGOTTEN_PAUSE: "pauses and resumes taken over from workers, as after a restore",
    Repair.FUTURE_TIME: "times pulled back, since a clock was ahead",
}


class Rescuer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._database = context.database
        self._transactions = context.transactions
        self._last_queue = ""

    async def run(self) -> None:
        await all_of(
            self._repeat(self._repair_store),
            self._repeat(self._settle_lost_jobs),
            self._repeat(self._settle_stranded_shards),
            self._follow_the_clock(),
        )

    async def _repeat(self, search: Callable[[], Awaitable[None]]) -> None:
        """Searches less often in a store in which that takes long."""
        while True:
            began = self._database.seconds_of_slow_reads
            with _surviving_errors():
                await search()
            took = self._database.seconds_of_slow_reads - began
            await asyncio.sleep(min(max(_PAUSE, took * _PAUSE_PER_SECOND_OF_SEARCH), 30))

    async def _repair_store(self) -> None:
        for check in rescue.CHECKS:
            with _surviving_errors():
                await self._run_check(check)

    async def _run_check(self, check: rescue.Check) -> None:
        while found := await self._database.read_slowly(check.find):
            count = await self._transactions.run(check.mend, found)
            await self._report(check.repair, count)
            has_more = check.is_sliced
            while has_more:
                has_more = await self._transactions.run(check.mend, found) > 0
            if len(found) < stuck.MOST_FOUND or not count:
                return

    async def _next_queues(self) -> list[str]:
        """The queues that jobs name. If there are very many, each search takes the next page."""
        names = await self._database.read_slowly(
            lost_jobs.queue_names, self._last_queue, _MOST_QUEUES
        )
        self._last_queue = names[-1] if len(names) == _MOST_QUEUES else ""
        return [name for name in names if not name.startswith(INBOX)]

    async def _settle_lost_jobs(self) -> None:
        if (broker := self._context.broker) is None or not broker.is_marker_checked:
            return
        watch = LossWatch(self._context, broker)
        wiped_at = await self._database.read(broker_marker.wiped_at)
        queues = await watch.empty_queues(await self._next_queues())
        expected = await self._database.read_slowly(
            lost_jobs.overdue_in_queues,
            queues,
            now=time.time(),
            retry_grace=_RETRY_GRACE,
            wiped_at=wiped_at,
            most=_MOST_WATCHED,
        )
        unlisted = await self._database.read_slowly(_unlisted_by_their_workers)
        if not await self._outlast_a_moment(expected, unlisted):
            return
        proof = await watch.prove(set(expected))

        for chunk in chunks(unlisted.items(), CHUNK_SIZE):
            count = await self._transactions.run(rescue.requeue_unheld, dict(chunk), proof.running)
            await self._report(Repair.UNHELD_JOB, count)
        for queue in proof.queues:
            total = rescue.Repairs()
            for chunk in chunks(expected[queue].items(), CHUNK_SIZE):
                while done := await self._transactions.run(
                    rescue.settle_lost, dict(chunk), proof.running, wiped_at
                ):
                    total += done
            for repair, count in total.items():
                await self._report(repair, count, f" in queue {queue!r}")

    async def _settle_stranded_shards(self) -> None:
        """A shard must look stranded before and after a time in which workers can be heard."""
        broker = self._context.broker
        if broker is None or time.time() < broker.connected_at + LOST_AFTER:
            return
        before = await self._database.read_slowly(shards.stranded, time.time())
        if not any(before):
            return
        watch = LossWatch(self._context, broker)
        await watch.check_that_workers_can_report()
        await asyncio.sleep(HEARTBEAT_SECONDS + 1)
        await watch.check_that_workers_can_report()
        after = await self._database.read_slowly(shards.stranded, time.time())
        await asyncio.wait_for(broker.tracker.catch_up(), LOST_AFTER)
        for repair, mend, earlier, snapshot in (
            (Repair.ORPHANED_SHARD, broadcasts.end_orphaned, before.orphaned, after.orphaned),
            (
                Repair.UNDELIVERED_SHARD,
                broadcasts.resend_undelivered,
                before.undelivered,
                after.undelivered,
            ),
        ):
            for chunk in chunks(earlier.keys() & snapshot.keys(), CHUNK_SIZE):
                while count := await self._transactions.run(
                    mend, {seq: snapshot[seq] for seq in chunk}
                ):
                    await self._report(repair, count)

    async def _outlast_a_moment(
        self, expected: dict[str, dict[int, int]], unlisted: dict[int, int]
    ) -> bool:
        """Drops from the snapshots the jobs that were merely on their way. Says if any is left."""
        snapshots = [*expected.values(), unlisted]
        if any(snapshots):
            await asyncio.sleep(1)
        for snapshot in snapshots:
            if len(snapshot) <= CHUNK_SIZE:
                rows = await self._database.read(lost_jobs.unchanged_since, snapshot)
                for seq in snapshot.keys() - {row.seq for row in rows}:
                    del snapshot[seq]
        return any(snapshots)

    async def _follow_the_clock(self) -> None:
        """Corrects stored times at the start, and whenever the clock has gone back."""
        while True:
            with _surviving_errors():
                await self._pull_back_times()
                while time.time() > self._transactions.latest_time - rescue.CLOCK_MARGIN:
                    await asyncio.sleep(1)
                self._transactions.latest_time = time.time()
            await asyncio.sleep(1)

    async def _pull_back_times(self) -> None:
        after: str | None = ""
        total = 0
        while after is not None:
            count, after = await self._transactions.run(rescue.pull_back_schedules, after)
            total += count
        while count := await self._transactions.run(rescue.pull_back_permits_and_leases):
            total += count
        await self._report(Repair.FUTURE_TIME, total)

    async def _report(self, repair: Repair, count: int, where: str = "") -> None:
        if count:
            log.warning("the rescuer repaired%s: %s: %d", where, _MEANINGS[repair], count)
            self._context.repairs[repair] += count
            change = f"{_MEANINGS[repair]}: {count:,}{where}"
            source = f"the rescuer of {self._context.name}"
            await self._database.write(audit.add, source, change, is_repair=True)


@contextlib.contextmanager
def _surviving_errors() -> Iterator[None]:
    try:
        yield
    except (StoreUnavailable, ConnectionLost, TimeoutError):
        pass  # Other services report an outage.
    except Exception:
        log.exception("the rescuer failed; it will try again")


def _unlisted_by_their_workers(connection: Connection) -> dict[int, int]:
    """A snapshot of the running jobs that a later, complete heartbeat of their worker omits."""
    beats = {
        beat.name: (beat.sent_at, set(beat.running))
        for beat, _ in workers.latest_heartbeats(connection)
        if beat.busy == len(beat.running)
    }
    found = {}
    for job, progress in lost_jobs.running(connection):
        sent_at, listed = beats.get(job.worker, (0, ()))
        if sent_at > (job.started_at or 0) and job.id not in listed:
            found[job.seq] = progress
    return found
