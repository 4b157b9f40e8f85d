"""The checks of `doctor` for the limits and policies of a broker that somebody else runs.

AMQP shows neither, so it tries them out. With the management API it can also read them.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from broker_sched.amqp import ladder
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.publisher import PublishingSession
from broker_sched.amqp.sizes import Batch, TooLarge
from broker_sched.amqp.topology import Names
from broker_sched.cli.findings import Finding
from broker_sched.loops import wait_for
from broker_sched.protocol.fleet import EARLY_RETRY_FIX
from broker_sched.protocol.message import ALWAYS_FITS, Message, anchor
from broker_sched.settings import PREFIX, Settings

_PROBE_WAIT = 3.2
_PROBE_TOLERANCE = 0.2
_PROBE_TIMEOUT = 10
_ROOM_FOR_REPORT = 4096
_HARMS = {
    "message-ttl": "ends retries' waits early, and drops jobs and records that wait that long",
    "expires": "deletes idle queues, with the jobs and retries in them",
    "max-length": "refuses or drops jobs and records once a queue is that long",
    "max-length-bytes": "refuses or drops jobs and records once a queue is that large",
    "delivery-limit": "drops the jobs that a worker held beside one that crashed it",
}


async def try_out(url: str, settings: Settings) -> list[Finding]:
    """Sends a message of the largest size, and one through the retry ladder, to its own queue."""

    async def declare_nothing(_: Connection) -> None: ...

    names = Names(settings.namespace)
    queue = f"{settings.namespace}.doctor.{secrets.token_hex(8)}"
    session = await PublishingSession.open(url, "doctor", declare_nothing)
    try:
        channel, arrived = session.channel, asyncio.Event()
        arguments = {"x-queue-type": "classic"}
        await channel.call(channel.pika.queue_declare, queue, exclusive=True, arguments=arguments)
        await channel.call(channel.pika.queue_bind, queue, names.route, queue)
        await channel.call(
            channel.pika.basic_consume,
            queue,
            lambda *delivery: None if delivery[-1] else arrived.set(),
            auto_ack=True,
        )
        return [
            await _try_size(session, settings, Message(names.route, queue, b"", {})),
            await _try_ladder(session, names, queue, arrived),
        ]
    except ConnectionLost as lost:
        return [Finding("limits", "warning", f"they could not be tried out: {lost}")]
    finally:
        await session.close()


async def _try_size(session: PublishingSession, settings: Settings, probe: Message) -> Finding:
    probe.body = bytes(max(settings.max_job_size, settings.max_result_size) + _ROOM_FOR_REPORT)
    try:
        await session.publish(Batch([probe]))
    except TooLarge as error:
        detail = f"the broker takes messages of {error.limit:,} bytes at most"
        if error.limit < ALWAYS_FITS:
            return Finding("size", "problem", detail, f"raise max_message_size to {ALWAYS_FITS}")
        fix = (
            f"raise max_message_size, or set {PREFIX}MAX_JOB_SIZE and {PREFIX}MAX_RESULT_SIZE to "
            f"{error.limit - _ROOM_FOR_REPORT}"
        )
        return Finding("size", "warning", f"{detail}, less than a job or result may be", fix)
    return Finding("size", "ok", "the broker takes the largest job and result")


async def _try_ladder(
    session: PublishingSession, names: Names, queue: str, arrived: asyncio.Event
) -> Finding:
    exchange, headers = ladder.entry(names, _PROBE_WAIT)
    probe = anchor(exchange, queue)  # Should it outlive its queue, a server ignores it.
    probe.properties["headers"] = headers
    began = time.monotonic()
    await session.publish(Batch([probe]))
    if not await wait_for(arrived, _PROBE_TIMEOUT):
        detail = f"a wait of {_PROBE_WAIT} s was not over after {_PROBE_TIMEOUT} s"
        return Finding("retries", "problem", detail, f"read RabbitMQ's log, and {EARLY_RETRY_FIX}")
    if (took := time.monotonic() - began) < _PROBE_WAIT - _PROBE_TOLERANCE:
        detail = f"a wait of {_PROBE_WAIT} s was over after {took:.1f} s"
        return Finding("retries", "problem", detail, EARLY_RETRY_FIX)
    return Finding("retries", "ok", f"a wait of {_PROBE_WAIT} s is kept")


def read_policies(management_url: str, broker_url: str, namespace: str) -> list[Finding]:
    """Logs in as the broker's user, unless the management URL has a user of its own."""
    broker = urlsplit(broker_url)
    login = unquote(broker.username or ""), unquote(broker.password or "")
    try:
        base = httpx.URL(management_url.strip())
        api = f"{base.path.rstrip('/').removesuffix('/api')}/api/queues{broker.path}"
        response = httpx.get(
            base.copy_with(raw_path=api.encode(), fragment=None),
            auth=None if base.userinfo else login,
            timeout=30,
        )
        if not response.is_success:
            raise ValueError(f"it answered {response.status_code} {response.reason_phrase}")
        queues = [each for each in response.json() if each["name"].startswith(f"{namespace}.")]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        fix = "give the address of RabbitMQ's management pages; the user needs the tag `management`"
        return [Finding("policies", "problem", f"the management API cannot be read: {error}", fix)]
    return list(judge_policies(queues)) or [Finding("policies", "ok", "none harms the namespace")]


def judge_policies(queues: list[dict[str, Any]]) -> Iterator[Finding]:
    """Takes queues as the management API describes them."""
    affected: dict[tuple[str, object], list[str]] = {}
    for queue in queues:
        with contextlib.suppress(AttributeError):  # With no policy, the definition may be a list.
            for key, value in queue.get("effective_policy_definition", {}).items():
                if key in _HARMS and value != -1:
                    affected.setdefault((key, value), []).append(queue["name"])
    for (key, value), names in affected.items():
        detail = f"{key} = {value} on {len(names)} queues, such as {min(names)}: it {_HARMS[key]}"
        is_certain = key in ("message-ttl", "expires") and any(".retry." in n for n in names)
        fix = "have the policy's pattern leave the namespace out"
        yield Finding("policies", "problem" if is_certain else "warning", detail, fix)
