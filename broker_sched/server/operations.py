"""The operations that a server carries out, whichever way the request came."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import pika

from broker_sched.amqp.forwarding import forwarded
from broker_sched.amqp.topology import Names
from broker_sched.loops import first_of
from broker_sched.model import codec
from broker_sched.model.control import (
    OPERATIONS,
    Changed,
    ChangeDead,
    Finished,
    GetJob,
    ListDead,
    ListJobs,
    Page,
    WaitForJobs,
)
from broker_sched.model.errors import InvalidJob, JobNotFound, RequestFailed, nearest
from broker_sched.model.job import identify
from broker_sched.model.marks import Marks
from broker_sched.model.message import Message
from broker_sched.model.states import State
from broker_sched.model.status import JobStatus
from broker_sched.server.relay import Relay, to_outgoing, unpack_properties
from broker_sched.server.waiters import Waiters
from broker_sched.settings import MIB
from broker_sched.store import changing, reading
from broker_sched.store.changing import Replayed
from broker_sched.store.database import BadData, Database, StoreUnavailable
from broker_sched.store.outbox import Outgoing

log = logging.getLogger("broker_sched.server")

LARGEST_REQUEST = 2 * MIB
_CATCH_UP_TIMEOUT = 5
_READERS: dict[str, codec.Reader[Any]] = {
    op: codec.Reader(spec.params, "`params`") for op, spec in OPERATIONS.items()
}


class Operations:
    def __init__(
        self,
        database: Database,
        names: Names,
        waiters: Waiters,
        relay: Relay,
        caught_up: Callable[[], Awaitable[None]],
    ) -> None:
        self._database = database
        self._names = names
        self._waiters = waiters
        self._relay = relay
        self._caught_up = caught_up

    async def carry_out(self, op: str, params: dict[str, Any]) -> Any:
        """Raises `RequestFailed` with the code for the answer."""
        if op not in OPERATIONS:
            raise RequestFailed(
                f"there is no operation {op[:100]!r}{nearest(op, OPERATIONS)}", "unknown_op"
            )
        try:
            checked = _READERS[op].read(codec.encode(params), LARGEST_REQUEST)
            return await getattr(self, "_" + op.replace(".", "_"))(checked)
        except (InvalidJob, BadData) as error:
            raise RequestFailed(str(error)) from None
        except StoreUnavailable as error:
            raise RequestFailed(f"the server's database failed: {error}", "unavailable") from None

    async def _jobs_get(self, params: GetJob) -> JobStatus:
        if params.wait:
            await self._jobs_wait(WaitForJobs([params.id], params.wait))
        found = await self._database.read(reading.statuses, [params.id])
        if not found:
            await self._catch_up()
            found = await self._database.read(reading.statuses, [params.id])
        if not found:
            raise JobNotFound(f"there is no job {params.id!r}")
        return found[0]

    async def _jobs_wait(self, params: WaitForJobs) -> Finished:
        """Answers as soon as one job is final, or surely missing."""
        deadline = asyncio.get_running_loop().time() + params.wait
        is_caught_up = False

        async def catch_up() -> None:
            nonlocal is_caught_up
            await self._caught_up()
            is_caught_up = True

        with self._waiters.watching(params.ids) as ended:
            while True:
                ended.clear()
                is_sure = is_caught_up
                jobs, missing = await self._database.read(reading.finished, params.ids)
                if jobs or (missing and is_sure):
                    return Finished(jobs, missing if is_sure else [])
                try:
                    async with asyncio.timeout_at(deadline):
                        await (first_of(ended.wait(), catch_up()) if missing else ended.wait())
                except TimeoutError:
                    return Finished([], [])

    async def _jobs_list(self, params: ListJobs) -> Page:
        return await self._list(params, params.state)

    async def _dead_list(self, params: ListDead) -> Page:
        return await self._list(params, State.FAILED)

    async def _dead_replay(self, params: ChangeDead) -> Changed:
        async def replay(before: int | None) -> list[int]:
            seqs = await self._database.write(
                changing.replay_if_dead, params, before, self._release
            )
            self._relay.wake()
            return seqs

        return await self._change_dead("replayed", params, replay)

    async def _dead_purge(self, params: ChangeDead) -> Changed:
        return await self._change_dead(
            "purged", params, lambda seq: self._database.write(changing.purge_if_dead, params, seq)
        )

    async def _list(self, params: ListDead, state: State | None) -> Page:
        with contextlib.suppress(TimeoutError):  # A listing shows what was just submitted.
            await asyncio.wait_for(self._caught_up(), 0.1)
        return await self._database.read(reading.page, params, state)

    async def _change_dead(
        self, verb: str, params: ChangeDead, chunk: Callable[[int | None], Awaitable[list[int]]]
    ) -> Changed:
        # A letter and its event travel apart, and the later one would bring a purged row back.
        await self._catch_up()
        if params.dry_run:
            return Changed(await self._database.read(changing.count_dead, params))
        count, before = 0, None
        while seqs := await chunk(before):
            count, before = count + len(seqs), min(seqs)
        log.info("%s %d dead letters: %.500s", verb, count, codec.encode(params).decode())
        return Changed(count)

    async def _catch_up(self) -> None:
        try:
            await asyncio.wait_for(self._caught_up(), _CATCH_UP_TIMEOUT)
        except TimeoutError:
            raise RequestFailed(
                "the tracker is behind, so the server cannot tell yet; try again", "unavailable"
            ) from None

    def _release(self, job: Replayed) -> Outgoing:
        """Straight to the router: the store has the job, and needs no copy."""
        kept = pika.BasicProperties(priority=job.priority)
        if job.properties is not None:
            kept = unpack_properties(job.properties)
        properties = forwarded(kept, Marks(generation=job.generation).headers())
        if identify(job.body, kept.message_id)[0] != job.id:
            properties["message_id"] = job.id
        key = job.queue.encode()[:255]
        return to_outgoing(Message(self._names.route, key, job.body, properties))
