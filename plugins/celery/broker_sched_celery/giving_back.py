"""Going back to Celery: sends each unfinished job to the queue that its message came from."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from amqp.exceptions import NotFound
from celery import Celery

from broker_sched import App, Client, ConfigError, GiveUp, JobNotFound, RequestFailed, Retry, Skip
from broker_sched.hooks import Execution, QueueRegistry, WorkerInfo, hookimpl
from broker_sched_celery import beat, limits
from broker_sched_celery.adoption import Adoption
from broker_sched_celery.envelope import Envelope
from broker_sched_celery.listing import jobs_in
from broker_sched_celery.names import our_name

_EXECUTOR = "celery-give-back"
_UNFINISHED = ("scheduled", "waiting", "queued", "retrying", "running")
_NO_LIMIT = "100000/s"
_POLL_SECONDS = 0.2
_STALL_SECONDS = 60
"""Long enough for the rescuer to end the record of a job that a Celery worker has taken over."""


class _Sender:
    """A plugin whose executor publishes a job's message instead of running its task."""

    def __init__(self, celery: Celery, queues: set[str]) -> None:
        self.sent = self.failed = 0
        self._celery = celery
        self._queues = queues
        self._connection = celery.connection_for_write(transport_options={"confirm_publish": True})

    @hookimpl
    def executors(self) -> dict[str, Callable[[], "_Sender"]]:
        return {_EXECUTOR: lambda: self}

    @hookimpl
    def register_queues(self, registry: QueueRegistry) -> None:
        for queue in self._queues:
            registry.add(queue)

    @hookimpl
    def on_dead_letter(self) -> None:
        self.failed += 1

    async def start(self, worker: WorkerInfo) -> None:
        pass

    async def run(self, execution: Execution) -> None:
        envelope = Envelope.of(execution.job, self._celery)
        with execution.untimed():  # The job's timeout is its task's.
            await asyncio.to_thread(self._send, envelope, *execution.arguments())
        self.sent += 1
        raise Skip("it was given back to Celery")

    async def stop(self) -> None:
        self._connection.release()

    def _send(self, envelope: Envelope, args: Any, kwargs: Any) -> None:
        properties = {
            k: v for k, v in envelope.properties.items() if k not in ("user_id", "expiration")
        }
        try:
            with self._connection.channel() as channel:
                channel.queue_declare(envelope.queue, passive=True)
                self._connection.Producer(channel).publish(
                    envelope.whole_body(args, kwargs),
                    routing_key=envelope.queue,
                    headers=dict(envelope.headers),
                    **properties,
                )
        except NotFound:
            raise GiveUp(f"Celery's queue {envelope.queue!r} is gone") from None
        except Exception:
            self._connection = self._connection.clone()
            raise


def give_back(adoption: Adoption) -> tuple[int, int]:
    """Returns how many jobs went back, and how many did not. A server must be running."""
    celery = adoption.celery
    with Client(**adoption.settings) as client, contextlib.ExitStack() as stack:
        _refuse_while_workers_run(client, celery)
        entries = beat.entries(celery)
        for name in entries:
            with contextlib.suppress(JobNotFound, RequestFailed):
                client.request("schedules.remove", {"name": our_name(name)})
        for task in celery.tasks.values():
            if limit := limits.rate_limit(celery, task):
                with contextlib.suppress(JobNotFound):
                    client.request("limits.set", {"name": limit.name, "rate": _NO_LIMIT})
                    stack.callback(client.request, "limits.reset", {"name": limit.name})

        tasks = {*celery.tasks, beat.tick_name(celery)}
        sender = _Sender(celery, {job["queue"] for job in _unfinished(client, tasks)})
        app = App(f"{celery.main}.give-back", plugins=[sender], **adoption.settings)
        for name in celery.tasks:
            app.declare(name, executor=_EXECUTOR, retry=Retry(max_retries=5))
        if entries:
            beat.add_tick_task(app, celery, entries)
        with app.running(concurrency=1, grace=5):
            left = _release_all(client, tasks)
        return sender.sent, left + sender.failed


def _refuse_while_workers_run(client: Client, celery: Celery) -> None:
    """Such a worker would run at once the jobs that are released ahead of their eta."""
    for worker in client.request("workers.list")["workers"]:
        if worker["state"] in ("live", "draining") and celery.tasks.keys() & set(worker["tasks"]):
            raise ConfigError(f"worker {worker['name']} is still running: stop it first")


def _release_all(client: Client, tasks: set[str]) -> int:
    """Returns how many jobs are left, once none is or nothing has moved for a while."""
    left, moved_at = -1, time.monotonic()
    while left and time.monotonic() < moved_at + _STALL_SECONDS:
        count = 0
        for job in _unfinished(client, tasks):
            count += 1
            if job["state"] == "scheduled":
                with contextlib.suppress(RequestFailed):  # Its time has just come.
                    client.request("jobs.move", {"id": job["id"], "delay": 0})
        if count != left:
            left, moved_at = count, time.monotonic()
        time.sleep(_POLL_SECONDS if left else 0)
    return left


def _unfinished(client: Client, tasks: set[str]) -> Iterator[dict[str, Any]]:
    return (job for job in jobs_in(client, _UNFINISHED) if job["task"] in tasks)
