"""Submits and requests with deadlines, across lost connections, on any `Transport`."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from broker_sched.amqp import errors, topology
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.publisher import Batch
from broker_sched.amqp.reconnector import Reconnector
from broker_sched.amqp.topology import Names
from broker_sched.client.envelopes import Envelope, in_seconds, read_response, request_message
from broker_sched.client.transport import Transport
from broker_sched.client.watcher import Watcher
from broker_sched.loops import all_of
from broker_sched.model.errors import (
    BrokerBlocked,
    BrokerSchedError,
    ServerUnavailable,
    SubmitUnconfirmed,
)
from broker_sched.model.status import JobStatus
from broker_sched.protocol.fleet import Stats
from broker_sched.protocol.requests import OPERATIONS, CancelOutcome
from broker_sched.settings import MIB, Settings

_WINDOW_JOBS = 500
_WINDOW_BYTES = 4 * MIB
_WINDOWS_IN_FLIGHT = 3
_PAUSE = 0.1


class _Submit:
    """The progress of one call."""

    def __init__(self, envelopes: Sequence[Envelope]) -> None:
        self.windows = [(window, Batch([m for _, m in window])) for window in _split(envelopes)]
        self.was_sent = False
        self.trouble = ""

    def unconfirmed(self) -> list[str]:
        return [window[n][0] for window, batch in self.windows for n in batch.unconfirmed]


class ClientSession:
    """Lives on one event loop."""

    def __init__(
        self, settings: Settings, connect: Callable[[str], Awaitable[Transport]], queues: set[str]
    ) -> None:
        """It declares `queues`, which may grow, so that jobs can wait for their first worker."""
        self._settings = settings
        self._names = Names(settings.namespace)
        self.reconnector = Reconnector(settings, "client", connect)
        self._queues = queues
        self._declared: tuple[Transport | None, frozenset[str]] = None, frozenset()
        self._declaring = asyncio.Lock()
        self._numbers = itertools.count()
        self.watcher = Watcher(self.request)

    async def submit(self, envelopes: Sequence[Envelope]) -> None:
        submit = _Submit(envelopes)
        batches = (batch for _, batch in submit.windows)

        async def deliver_in_turn() -> None:
            for batch in batches:
                async with asyncio.timeout(self._settings.submit_timeout):
                    await self._deliver(batch, submit)

        try:
            if len(submit.windows) > 1:
                await all_of(*(deliver_in_turn() for _ in range(_WINDOWS_IN_FLIGHT)))
            else:
                await deliver_in_turn()
        except TimeoutError:
            raise await self._explain(submit, len(envelopes)) from None

    async def request(
        self,
        op: str,
        params: Mapping[str, Any] | bytes,
        timeout: float | None = None,
        *,
        extra_time: float = 0,
        headers: Mapping[str, str] = {},
    ) -> Any:
        """Only what merely reads is asked again after a lost connection."""
        seconds = (timeout or self._settings.request_timeout) + extra_time
        reads_only = op in OPERATIONS and OPERATIONS[op].reads_only
        number = str(next(self._numbers))
        request = request_message(self._names, op, params, number, seconds, headers)
        transport = None
        try:
            async with asyncio.timeout(seconds):
                while True:
                    transport = None
                    try:
                        transport = await self._transport()
                        return read_response(op, await transport.ask(request))
                    except ConnectionLost as lost:
                        if lost.code == errors.ACCESS_REFUSED:
                            raise errors.permission_refused(lost) from None
                        self._declared = None, frozenset()
                        if transport is not None and not reads_only:
                            raise ServerUnavailable(
                                f"no answer came ({lost}); the request may have been carried out"
                            ) from None
                    await asyncio.sleep(_PAUSE)
        except TimeoutError:
            if transport is None:
                raise self.reconnector.unavailable(seconds) from None
            cause = (
                errors.ALARM
                if await transport.is_blocked()
                else "is `broker-sched server` running?"
            )
            raise ServerUnavailable(
                f"no server answered in namespace {self._names.namespace!r} within "
                f"{seconds:g} s: {cause}"
            ) from None

    async def status(self, job_id: str) -> JobStatus:
        status: JobStatus = await self.request("jobs.get", {"id": job_id})
        return status

    async def stats(self, window: float | timedelta, queue: str | None) -> Stats:
        params = {"window": round(in_seconds(window) or 0), "queue": queue}
        stats: Stats = await self.request("server.stats", params)
        return stats

    async def cancel(self, op: str, **pick: str) -> CancelOutcome:
        outcome: CancelOutcome = (await self.request(op, pick)).outcome
        return outcome

    async def move(
        self, job_id: str, run_at: datetime | None, delay: float | timedelta | None
    ) -> None:
        await self.request(
            "jobs.move", {"id": job_id, "run_at": run_at, "delay": in_seconds(delay)}
        )

    async def close(self) -> None:
        await self.watcher.close()
        await self.reconnector.close()

    async def _deliver(self, batch: Batch, submit: _Submit) -> None:
        while True:
            try:
                transport = await self._transport()
                submit.was_sent = True
                await transport.publish(batch)
                if not batch.unconfirmed:
                    return
                # Not again: the exchange's other queues have taken it, and each copy would run.
                raise SubmitUnconfirmed(
                    "a queue refused a job, and may be full; the outcome is unknown",
                    submit.unconfirmed(),
                )
            except ConnectionLost as lost:
                if lost.code == errors.ACCESS_REFUSED:
                    raise errors.permission_refused(lost) from None
                submit.trouble = str(lost)
            await asyncio.sleep(_PAUSE)

    async def _transport(self) -> Transport:
        transport = await self.reconnector.get()
        if self._declared != (transport, frozenset(self._queues)):
            async with self._declaring:
                if self._declared != (transport, queues := frozenset(self._queues)):
                    try:
                        kind = self._settings.queue_type, transport.version
                        await transport.declare(topology.core(self._names, sorted(queues), *kind))
                    except ConnectionLost as lost:
                        # A user who may only publish relies on what others have declared.
                        if lost.code != errors.ACCESS_REFUSED:
                            raise errors.declaration_refused(lost) from None
                    self._declared = transport, queues
        return transport

    async def _explain(self, submit: _Submit, total: int) -> BrokerSchedError:
        seconds, ids, transport = (
            self._settings.submit_timeout,
            submit.unconfirmed(),
            self.reconnector.current,
        )
        what = f"job {ids[0]}" if total == 1 else f"{len(ids):,} of {total:,} jobs"
        unknown = f"the broker did not confirm {what} within {seconds:g} s; the outcome is unknown"
        if transport is not None and transport.is_open:
            if await transport.is_blocked():
                return BrokerBlocked(f"{unknown}: {errors.ALARM}", ids)
            if not submit.trouble:
                transport.abort()  # It may be frozen, and the next call should not wait on it too.
        if not submit.was_sent:
            return self.reconnector.unavailable(seconds)
        return SubmitUnconfirmed(unknown + (f" ({submit.trouble})" if submit.trouble else ""), ids)


def _split(envelopes: Sequence[Envelope]) -> Iterator[Sequence[Envelope]]:
    start = size = 0
    for end, (_, message) in enumerate(envelopes, 1):
        size += len(message.body)
        if end - start == _WINDOW_JOBS or size >= _WINDOW_BYTES or end == len(envelopes):
            yield envelopes[start:end]
            start, size = end, 0
