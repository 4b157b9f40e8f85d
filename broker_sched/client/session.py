"""Publishes a client's jobs and requests within their deadlines, across lost connections."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from datetime import datetime, timedelta
from typing import Any, Protocol, TypeVar

import msgspec

from broker_sched.amqp import errors, topology
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.reconnector import Reconnector
from broker_sched.amqp.sizes import Batch, TooLarge, limit_in
from broker_sched.amqp.topology import Names
from broker_sched.client.submitting import CheckedJob, JobMessage, MessageBuilder, in_seconds
from broker_sched.client.transport import DIRECT_REPLY, Transport
from broker_sched.client.watcher import Watcher
from broker_sched.loops import all_of
from broker_sched.model import codec
from broker_sched.model.errors import (
    BrokerBlocked,
    BrokerSchedError,
    JobNotFound,
    RequestFailed,
    ServerUnavailable,
    SubmitUnconfirmed,
    TooLargeForBroker,
)
from broker_sched.model.status import JobStatus
from broker_sched.model.workflow import LARGEST_WORKFLOW
from broker_sched.protocol.fleet import Stats
from broker_sched.protocol.headers import PARTS
from broker_sched.protocol.message import JSON, Message, routing_key_text
from broker_sched.protocol.requests import OPERATIONS, CancelOutcome, Request, Response
from broker_sched.settings import MIB, Settings
from broker_sched.tasks.values import ANY, InvalidValue

T = TypeVar("T")

# A large submit is published in windows, and each window has its own timeout.
_WINDOW_JOBS = 500
_WINDOW_BYTES = 4 * MIB
_WINDOWS_IN_FLIGHT = 3
_RETRY_PAUSE = 0.1

_decode_response = msgspec.json.Decoder(Response).decode


class SubmitProgress:
    """How far one submit has got, which the error must say if the submit times out."""

    def __init__(self, messages: Sequence[JobMessage]) -> None:
        self.windows = [
            (window, Batch([message for _, message in window])) for window in _windows(messages)
        ]
        self.total = len(messages)
        self.was_sent = False
        self.last_error = ""
        self.too_large: dict[str, TooLarge] = {}
        """Why the broker will never take a job, by the job's id."""

    def drop_too_large(self, batch: Batch, error: TooLarge) -> None:
        window = next(window for window, its_batch in self.windows if its_batch is batch)
        self.too_large[window[error.index][0]] = error
        del batch.unconfirmed[error.index]

    def too_large_error(self) -> TooLargeForBroker:
        job_id, cause = next(iter(self.too_large.items()))
        refused, total = len(self.too_large), self.total
        message = f"job {job_id} is {cause}"
        if refused > 1:
            message += f", and {refused - 1:,} more are too large as well"
        if total > refused:
            message += f". The rest were submitted: {total - refused:,} of {total:,} jobs"
        return TooLargeForBroker(message, list(self.too_large))

    def unconfirmed_ids(self) -> list[str]:
        ids = [window[index][0] for window, batch in self.windows for index in batch.unconfirmed]
        return [*ids, *self.too_large]


class ClientSession:
    """A client's dealings with the broker, over any `Transport`. It lives on one event loop."""

    def __init__(
        self, settings: Settings, connect: Callable[[str], Awaitable[Transport]], queues: set[str]
    ) -> None:
        """The session declares `queues`, which may grow, so that jobs can wait for a worker."""
        self._settings = settings
        self._names = Names(settings.namespace)
        self.reconnector = Reconnector(settings, "client", connect)
        self._queues = queues
        self._declared: tuple[Transport | None, frozenset[str]] = None, frozenset()
        self._declaring = asyncio.Lock()
        self._correlation_ids = itertools.count()
        self.watcher = Watcher(self.request)

    async def connect(self, seconds: float) -> None:
        """Connects now, and not with the first submit."""
        await self.reconnector.get_within(seconds)

    async def submit(self, messages: Sequence[JobMessage]) -> None:
        """Publishes the messages, and returns once the broker has confirmed all of them."""
        await self._submit(SubmitProgress(messages))

    async def _submit(self, progress: SubmitProgress) -> None:
        batches = (batch for _, batch in progress.windows)

        async def publish_batches() -> None:
            for batch in batches:
                async with asyncio.timeout(self._settings.submit_timeout):
                    await self._publish(batch, progress)

        try:
            if len(progress.windows) > 1:
                await all_of(*(publish_batches() for _ in range(_WINDOWS_IN_FLIGHT)))
            else:
                await publish_batches()
        except TimeoutError:
            raise await self._timeout_error(progress) from None
        if progress.too_large:
            raise progress.too_large_error()

    async def request(
        self,
        op: str,
        params: Mapping[str, Any] | bytes,
        timeout: float | None = None,
        *,
        extra_time: float = 0,
        headers: Mapping[str, str] = {},
    ) -> Any:
        """Returns a server's answer. After a lost connection, it repeats only what is safe to."""
        seconds = (timeout or self._settings.request_timeout) + extra_time
        spec = OPERATIONS.get(op)
        may_repeat = spec is not None and (spec.reads_only or spec.is_for_workers)
        correlation_id = str(next(self._correlation_ids))
        request = _request_message(self._names, op, params, correlation_id, seconds, headers)
        transport = None
        try:
            async with asyncio.timeout(seconds):
                while True:
                    transport = None
                    try:
                        transport = await self._transport()
                        return _read_response(op, await transport.ask(request))
                    except ConnectionLost as lost:
                        if lost.code == errors.ACCESS_REFUSED:
                            raise errors.permission_refused(lost) from None
                        if (limit := limit_in(lost)) and len(request.body) > limit:
                            excess = TooLarge(0, len(request.body), limit)
                            raise RequestFailed(f"the request is {excess}") from None
                        self._declared = None, frozenset()
                        if transport is not None and not may_repeat:
                            raise ServerUnavailable(
                                f"no answer came ({lost}); the request may have been carried out"
                            ) from None
                    await asyncio.sleep(_RETRY_PAUSE)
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

    async def cancel(self, op: str, **target: str) -> CancelOutcome:
        outcome: CancelOutcome = (await self.request(op, target)).outcome
        return outcome

    async def move(
        self, job_id: str, run_at: datetime | None, delay: float | timedelta | None
    ) -> None:
        await self.request(
            "jobs.move", {"id": job_id, "run_at": run_at, "delay": in_seconds(delay)}
        )

    async def signal(self, job_id: str, name: str, payload: Any, signal_id: str | None) -> None:
        params = {"id": job_id, "name": name, "payload": payload, "signal_id": signal_id}
        await self.request("jobs.signal", params)

    async def close(self) -> None:
        await self.watcher.close()
        await self.reconnector.close()

    async def _publish(self, batch: Batch, progress: SubmitProgress) -> None:
        """Publishes until the batch is confirmed, on a new connection if one is lost."""
        while True:
            try:
                await self._send(batch, progress)
                if not batch.unconfirmed:
                    return
                # No second try: the exchange's other queues took the job, and each copy would run.
                queue = routing_key_text(next(iter(batch.unconfirmed.values())).routing_key)
                raise SubmitUnconfirmed(
                    f"a queue refused a job for {queue!r}, and may be full; the outcome is unknown",
                    progress.unconfirmed_ids(),
                )
            except TooLarge as error:
                progress.drop_too_large(batch, error)
                if not batch.unconfirmed:
                    return
                continue
            except ConnectionLost as lost:
                if lost.code == errors.ACCESS_REFUSED:
                    raise errors.permission_refused(lost) from None
                progress.last_error = str(lost)
            await asyncio.sleep(_RETRY_PAUSE)

    async def _send(self, batch: Batch, progress: SubmitProgress) -> None:
        transport = await self._transport()
        progress.was_sent = True
        await transport.publish(batch)

    async def _transport(self) -> Transport:
        """Returns an open connection on which all of the session's queues are declared."""
        transport = await self.reconnector.get()
        if self._declared != (transport, frozenset(self._queues)):
            async with self._declaring:
                queues = frozenset(self._queues)
                if self._declared != (transport, queues):
                    await self._declare(transport, sorted(queues))
                    self._declared = transport, queues
        return transport

    async def _declare(self, transport: Transport, queues: list[str]) -> None:
        try:
            await transport.declare(
                topology.core(self._names, queues, self._settings.queue_type, transport.version)
            )
        except ConnectionLost as lost:
            # A user who may only publish relies on what others have declared.
            if lost.code != errors.ACCESS_REFUSED:
                raise errors.declaration_refused(lost) from None

    async def _timeout_error(self, progress: SubmitProgress) -> BrokerSchedError:
        seconds = self._settings.submit_timeout
        ids, total = progress.unconfirmed_ids(), progress.total
        what = f"job {ids[0]}" if total == 1 else f"{len(ids):,} of {total:,} jobs"
        unknown = f"the broker did not confirm {what} within {seconds:g} s; the outcome is unknown"
        transport = self.reconnector.current
        if transport is not None and transport.is_open:
            if await transport.is_blocked():
                return BrokerBlocked(f"{unknown}: {errors.ALARM}", ids)
            if not progress.last_error:
                transport.abort()  # It may be frozen, and the next call should not wait on it too.
        if not progress.was_sent:
            return self.reconnector.unavailable(seconds)
        cause = f" ({progress.last_error})" if progress.last_error else ""
        return SubmitUnconfirmed(unknown + cause, ids)


Work = Callable[[ClientSession], Coroutine[Any, Any, T]]
"""Something to do with a session. A client runs it on the loop that the session lives on."""


class BlockingClient(Protocol):
    """What a handle needs from `Client`."""

    def _run(self, work: Work[T]) -> T: ...

    def _run_then(self, work: Work[T], callback: Callable[[Future[T]], object]) -> None: ...


class AwaitableClient(Protocol):
    """What a coroutine needs from either client."""

    _builder: MessageBuilder

    async def _run_async(self, work: Work[T]) -> T: ...


async def build_async(client: AwaitableClient, jobs: Sequence[CheckedJob]) -> list[JobMessage]:
    """Builds the jobs' messages without blocking the caller's loop."""

    async def request(op: str, params: Mapping[str, Any], timeout: float | None) -> Any:
        return await client._run_async(lambda session: session.request(op, params, timeout))

    return await client._builder.build_async(jobs, request)


async def submit_async(client: AwaitableClient, jobs: Sequence[CheckedJob]) -> list[str]:
    """Submits jobs without blocking the caller's loop, and returns their ids."""
    messages = await build_async(client, jobs)
    with client._builder.publishing(messages):
        await client._run_async(lambda session: session.submit(messages))
    return [job_id for job_id, _ in messages]


def cancel_by_key(task: str, key: str) -> Work[CancelOutcome]:
    return lambda session: session.cancel("jobs.cancel", task=task, key=key)


def _windows(messages: Sequence[JobMessage]) -> Iterator[Sequence[JobMessage]]:
    start = size = 0
    for end, (_, message) in enumerate(messages, 1):
        size += len(message.body)
        if end - start == _WINDOW_JOBS or size >= _WINDOW_BYTES or end == len(messages):
            yield messages[start:end]
            start = end
            size = 0


def _request_message(
    names: Names,
    op: str,
    params: Mapping[str, Any] | bytes,
    correlation_id: str,
    seconds: float,
    headers: Mapping[str, str],
) -> Message:
    try:
        raw = params if isinstance(params, bytes) else ANY.dump(dict(params))
        body = codec.encode(Request(op, msgspec.Raw(raw)))
        codec.check_limits(body, "request", LARGEST_WORKFLOW + 1000)
    except (InvalidValue, UnicodeError) as error:
        raise RequestFailed(f"the parameters are invalid: {error}") from None
    properties = {
        "content_type": JSON,
        "reply_to": DIRECT_REPLY,
        "correlation_id": correlation_id,
        "headers": {**headers, PARTS: True},
        # A server that starts later must not act on what its sender has given up.
        "expiration": str(int(seconds * 1000)),
    }
    return Message(names.control, "", body, properties, best_effort=True)


def _read_response(op: str, body: bytes) -> Any:
    response = _decode_response(body)
    if (error := response.error) is None:
        result_type = OPERATIONS[op].result if op in OPERATIONS else Any
        return msgspec.json.decode(response.result, type=result_type)
    if error.code == "not_found":
        raise JobNotFound(error.message)
    raise RequestFailed(error.message, error.code)
