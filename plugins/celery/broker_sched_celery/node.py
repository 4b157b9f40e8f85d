"""A process as Celery's code sees a worker: its name, its set-up and the worker's signals."""

import logging
import os
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

from celery import Celery, signals
from celery.app import trace
from celery.worker import state

from broker_sched_celery import threads


class Node:
    """The sender of the worker's signals, in place of Celery's worker and its consumer."""

    pool_cls = "threads"
    pool = gossip = event_dispatcher = None

    def __init__(self, celery: Celery) -> None:
        self.app = celery
        self.controller = self.consumer = self.task_consumer = self
        self.queues: list[Any] = []
        self.concurrency: int | None = None
        self._started_at: float | None = None
        self._has_tracers = False
        self.hostname = f"broker-sched-{os.getpid()}@{socket.gethostname()}"

    @property
    def is_set_up(self) -> bool:
        return self._started_at is not None

    def set_up(self, queues: Sequence[str] = ()) -> None:
        """Does what Celery does before and after it forks, since our processes inherit nothing."""
        if self.is_set_up:
            return
        self._started_at = time.monotonic()
        celery = self.app
        threads.make_safe()
        trace.setup_worker_optimizations(celery, self.hostname)
        signals.before_task_publish.connect(_pass_trace_on, weak=False)
        signals.celeryd_init.send(
            sender=self.hostname, instance=self, conf=celery.conf, options={"queues": list(queues)}
        )
        signals.worker_init.send(sender=self)
        _set_up_logging(celery)
        signals.celeryd_after_setup.send(sender=self.hostname, instance=self, conf=celery.conf)
        confirm_publishes(celery)
        celery.loader.init_worker_process()
        self._has_tracers = False
        self.build_tracers()
        signals.worker_process_init.send(sender=self.hostname)

    def build_tracers(self) -> None:
        """Gives each task the function through which Celery runs it, unless that is done."""
        if not self._has_tracers:
            for name, task in self.app.tasks.items():
                task.__trace__ = trace.build_tracer(
                    name, task, self.app.loader, self.hostname, app=self.app
                )
            self._has_tracers = True

    def announce_ready(self, concurrency: int) -> None:
        self.concurrency = concurrency
        signals.worker_ready.send(sender=self)

    def shut_down(self) -> None:
        is_worker = self.concurrency is not None  # Not one of its child processes.
        if is_worker:
            signals.worker_shutting_down.send(
                sender=self.hostname, sig="SIGTERM", how="Warm", exitcode=0
            )
        signals.worker_process_shutdown.send(sender=self.hostname, pid=os.getpid(), exitcode=0)
        if is_worker:
            self.app.loader.shutdown_worker()
            signals.worker_shutdown.send(sender=self)
        self._started_at = self.concurrency = None

    def stats(self) -> dict[str, Any]:
        """The answer to `celery inspect stats`."""
        return {
            "total": dict(state.total_count),
            "pid": os.getpid(),
            "clock": str(self.app.clock),
            "uptime": round(time.monotonic() - (self._started_at or 0)),
            "pool": {"implementation": "broker-sched", "max-concurrency": self.concurrency},
        }


def confirm_publishes(celery: Celery) -> None:
    """Or a job would be acknowledged before the broker has its retry or the next of its chain."""
    celery.conf.broker_transport_options = dict(celery.conf.broker_transport_options)
    # In place, since a setting with a namespace, as in Django, can outrank the assignment.
    celery.conf.broker_transport_options["confirm_publish"] = True
    # Whatever the program has sent so far has left pools with the old options.
    celery._pool = celery.amqp._producer_pool = None


def _set_up_logging(celery: Celery) -> None:
    """Sends the signals of logging. Unless a receiver takes over, the lines keep our format."""
    root = logging.getLogger()
    given = {"loglevel": root.level, "logfile": None, "colorize": False}
    if not signals.setup_logging.send(sender=None, format=celery.log.format, **given):
        signals.after_setup_logger.send(sender=None, logger=root, format=celery.log.format, **given)
        signals.after_setup_task_logger.send(
            sender=None,
            logger=logging.getLogger("celery.task"),
            format=celery.log.task_format,
            **given,
        )
        # Our default level is INFO and Celery's is WARNING, which spares a line for each task.
        if root.level == logging.INFO and not trace.logger.level:
            trace.logger.setLevel(logging.WARNING)


def _pass_trace_on(headers: dict[str, Any], **_: Any) -> None:
    """Lets what a task sends join the task's trace, so that a canvas is one trace."""
    if "opentelemetry.sdk.trace" in sys.modules:
        from opentelemetry import propagate

        propagate.inject(headers)
