"""The checks of `broker-sched doctor`. Each `judge_` function turns facts into findings."""

import asyncio
import time
from collections.abc import Collection, Iterator

import msgspec

from broker_sched.amqp import errors, ladder
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.topology import Binding, Declaration, Names, Queue
from broker_sched.cli import hosting_checks
from broker_sched.cli.findings import Finding
from broker_sched.client.sync import Client
from broker_sched.model.errors import BrokerSchedError, ConfigError
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.protocol.fleet import (
    BLOCKED,
    BLOCKED_FIX,
    EARLY_RETRY_FIX,
    QueueStatus,
    ServerStatus,
    WorkerStatus,
)
from broker_sched.protocol.requests import Queues, Workers
from broker_sched.settings import PREFIX, Settings

OLDEST_BROKER = (3, 13)
MOST_LAG = 5
MOST_SKEW = 1


_TOPOLOGY_OK = Finding("topology", "ok", "all exchanges and queues are there")


def run_all(client: Client, management_url: str | None = None) -> Iterator[Finding]:
    """Runs the checks in order, and stops where the next ones would only repeat a problem."""
    found = asyncio.run(_check_brokers(client._settings))
    yield from found
    if management_url:
        settings = client._settings
        yield from hosting_checks.read_policies(
            management_url, settings.urls()[0], settings.namespace
        )
    if _TOPOLOGY_OK not in found:
        return
    fix = "start `broker-sched server`, or read its log. Until then timed jobs and runs wait"
    try:
        client.request("server.get")  # Connects first, so that the timed request is short.
        fix = "the server answers, so check its database, and read its log"
        before = time.time()
        server = msgspec.convert(client.request("server.get"), ServerStatus)
        after = time.time()
        yield from judge_server(server)
        queues = msgspec.convert(client.request("queues.list"), Queues).queues
        workers = msgspec.convert(client.request("workers.list"), Workers).workers
    except BrokerSchedError as error:
        yield Finding("server", "problem", str(error), fix)
        return
    yield from judge_fleet(queues, workers, server.refusing)
    # The server read its clock during the request, so only a time outside that span is skew.
    server_time = server.time.timestamp()
    nearest_own_time = min(max(server_time, before), after)
    yield judge_clocks(nearest_own_time - server_time, workers)


async def _check_brokers(settings: Settings) -> list[Finding]:
    found: list[Finding] = []
    of_namespace: list[Finding] = []
    for url in settings.urls():
        try:
            connection = await Connection.open(url, "doctor")
        except ConnectionLost as error:
            fix = f"start RabbitMQ, or correct {PREFIX}URL"
            found.append(Finding("broker", "problem", str(error), fix))
            continue
        except ConfigError as error:  # Its message includes the fix.
            found.append(Finding("broker", "problem", str(error)))
            continue
        try:
            found.append(judge_version(errors.address(url), connection.version))
            if not of_namespace:
                of_namespace = await asyncio.wait_for(_check_topology(connection, settings), 20)
                of_namespace.append(judge_priority(settings.queue_type, connection.version))
                if _TOPOLOGY_OK in of_namespace:
                    of_namespace += await asyncio.wait_for(
                        hosting_checks.try_out(url, settings), 30
                    )
        except (ConnectionLost, TimeoutError) as error:
            cause = str(error) or "the broker does not answer"
            found.append(Finding("topology", "problem", cause, "read RabbitMQ's log"))
        finally:
            await connection.close()
    return found + of_namespace


async def _check_topology(connection: Connection, settings: Settings) -> list[Finding]:
    """Checks that the topology exists, and then declares it again.

    Declaring what exists changes nothing, but it fails on other arguments or missing permissions.
    """
    items = connection.needed_topology(settings, [DEFAULT_QUEUE])
    try:
        await _check_existence(connection, items)
        await connection.declare_all(items)
    except ConnectionLost as lost:
        if lost.code == errors.ACCESS_REFUSED:
            fix = "workers and servers need the permissions in the manual's page on clusters"
            return [Finding("permissions", "problem", str(lost), fix)]
        if lost.code == errors.NOT_FOUND:
            fix = f"run `broker-sched setup APP`, or check {PREFIX}NAMESPACE"
            fix += ". If it was there before, look for a policy with `expires`"
            return [Finding("topology", "problem", str(lost), fix)]
        if lost.code == errors.PRECONDITION_FAILED:
            fix = f"check {PREFIX}QUEUE_TYPE; or drain and delete that queue or exchange"
            return [Finding("topology", "problem", str(lost), fix)]
        raise
    found = []
    try:
        if ladder.needs_high_lane(connection.version):
            await _check_existence(connection, ladder.high_lane(Names(settings.namespace)))
    except ConnectionLost as lost:
        detail = f"retries of high priority may delay others: {lost}"
        found.append(
            Finding(
                "retries",
                "warning",
                detail,
                "run `broker-sched setup APP`, with room for 20 more queues",
            )
        )
    allowed = f"this user may declare and bind all of namespace {settings.namespace}"
    return [Finding("permissions", "ok", allowed), _TOPOLOGY_OK, *found]


async def _check_existence(connection: Connection, items: list[Declaration]) -> None:
    channel = await connection.channel()
    for item in items:
        if not isinstance(item, Binding):
            pika = channel.pika
            declare = pika.queue_declare if isinstance(item, Queue) else pika.exchange_declare
            await channel.call(declare, item.name, passive=True)


def judge_version(address: str, version: tuple[int, ...]) -> Finding:
    detail = f"RabbitMQ {'.'.join(map(str, version))} at {address}"
    if version < OLDEST_BROKER:
        return Finding("broker", "problem", detail, "upgrade to RabbitMQ 3.13 or newer")
    return Finding("broker", "ok", detail)


def judge_priority(queue_type: str, version: tuple[int, ...]) -> Finding:
    if queue_type == "classic":
        return Finding("priority", "ok", "strict, in classic queues, which are not replicated")
    if version >= (4, 3):
        return Finding("priority", "ok", "strict, in quorum queues")
    detail = "quorum queues ignore priority on this RabbitMQ"
    if version >= (4, 0):
        detail = "quorum queues have two bands on this RabbitMQ: 5 to 10 get two turns of three"
    fix = "give urgent tasks a queue of their own, or upgrade to RabbitMQ 4.3"
    return Finding("priority", "warning", detail, fix)


def judge_server(server: ServerStatus) -> Iterator[Finding]:
    yield Finding("server", "ok", f"{server.name}, version {server.version}, on {server.database}")
    lag = f"{server.tracker_lag:.1f} s behind, with {server.tracker_backlog or 0:,} messages to go"
    if server.tracker_lag > MOST_LAG:
        fix = "check the database's disk and the server's log; a burst passes by itself"
        yield Finding("tracker", "problem", lag, fix)
    else:
        yield Finding("tracker", "ok", lag)
    for stall in server.stalls:
        detail = f"no progress for {stall.seconds:.0f} s: {stall.cause}"
        yield Finding(stall.service, "problem", detail, "it goes on by itself once that is mended")
    for queue in server.refusing:
        detail = f"{queue!r} refuses jobs, so those that the server releases for it wait"
        fix = "add workers for it, or raise the max-length of its policy"
        yield Finding("queues", "warning", detail, fix)
    if server.set_aside:
        detail = f"{server.set_aside:,} messages, jobs, runs or schedules are set aside"
        yield Finding("server", "warning", detail, "`broker-sched aside list` says why")


def judge_fleet(
    queues: list[QueueStatus], workers: list[WorkerStatus], refusing: Collection[str] = ()
) -> Iterator[Finding]:
    """`judge_server` has reported the `refusing` queues, so of those only a pause is news."""
    lost = [worker.name for worker in workers if worker.state == "lost"]
    if lost:
        fix = "look at their hosts and logs. The broker gives their jobs to other workers"
        yield Finding("workers", "warning", f"no heartbeat from {', '.join(lost[:10])}", fix)
    if live := len(workers) - len(lost):
        yield Finding("workers", "ok", f"{live} live")
    else:
        yield Finding("workers", "warning", "none is live", "start `broker-sched worker APP`")
    if blocked := [worker.name for worker in workers if worker.is_blocked]:
        yield Finding("workers", "warning", f"{', '.join(blocked[:10])} {BLOCKED}", BLOCKED_FIX)
    if early := sum(worker.early_retries for worker in workers):
        detail = f"{early:,} came back to the workers before their time, and had to wait again"
        yield Finding("retries", "warning", detail, EARLY_RETRY_FIX)
    judged = [queue for queue in queues if queue.paused or queue.name not in refusing]
    found = [finding for queue in judged if (finding := _judge_queue(queue))]
    yield from found
    if not found and not refusing:
        yield Finding("queues", "ok", "each has a worker")


def looks_purged(queue: QueueStatus) -> bool:
    """Returns whether the store shows queued jobs that the broker's queue seems to have lost.

    A job that a worker has just taken still shows as queued, so one is allowed for each busy slot.
    It is only a hint: the jobs that a worker has prefetched show as queued too.
    """
    return queue.depth == 0 and queue.counts.get("queued", 0) > queue.busy


def _judge_queue(queue: QueueStatus) -> Finding | None:
    if queue.paused:
        fix = f"when it should run again: `broker-sched queues resume {queue.name}`"
        return Finding("queues", "warning", f"{queue.name!r} is paused", fix)
    if looks_purged(queue):
        detail = f"{queue.name!r} is empty, yet its jobs show as queued: {queue.counts['queued']:,}"
        fix = "none if workers hold them. If it was purged, they soon end as lost: see `dead list`"
        return Finding("queues", "warning", detail, fix)
    if queue.workers:
        return None
    waiting = max(queue.depth or 0, queue.counts.get("queued", 0))
    detail = f"{queue.name!r} has no worker, and {waiting:,} queued"
    fix = f"start `broker-sched worker APP --queue {queue.name}`"
    return Finding("queues", "problem" if waiting else "warning", detail, fix)


def judge_clocks(own_skew: float, workers: list[WorkerStatus]) -> Finding:
    skews = {"this machine": own_skew} | {
        worker.name: worker.clock_skew for worker in workers if worker.state != "lost"
    }
    off = [
        f"{name} is {abs(skew):.1f} s {'ahead of' if skew > 0 else 'behind'} the server"
        for name, skew in skews.items()
        if abs(skew) > MOST_SKEW
    ]
    if off:
        fix = "run NTP on every machine: expiry, rate limits and recorded times rest on the clocks"
        return Finding("clocks", "warning", "; ".join(off[:10]), fix)
    return Finding("clocks", "ok", f"within {MOST_SKEW} s of the server's")
