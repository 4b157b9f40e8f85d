"""Tells Celery of the ends that its tracer cannot see, so that no caller or chord waits for ever.

A job in a child process may be killed or crash. Any job may be cancelled or refused before it runs.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from celery import signals
from celery.app.task import Context
from celery.exceptions import InvalidTaskError, NotRegistered, TimeLimitExceeded, WorkerLostError
from celery.worker import state

from broker_sched import RetryLater
from broker_sched.hooks import Execution, JobEvent, hookimpl
from broker_sched_celery import limits
from broker_sched_celery.envelope import CELERY_ID, Envelope
from broker_sched_celery.node import Node
from broker_sched_celery.requests import request_for
from broker_sched_celery.running import exception_info

_REVOKED, _HOSTNAME = "celery-revoked", "celery-hostname"
"""Headers by which a worker tells its child what only the worker knows."""
_TIMEOUT, _CRASHED = "Timeout", "Crashed"
_NOT_TO_TELL = ("exception", "not_retryable", "invalid_result", "lost")
"""The tracer has seen the first three. A lost job has probably run on one of Celery's workers."""


class Endings:
    def __init__(self, node: Node, function: object) -> None:
        self._node = node
        self._function = function
        self._killed: dict[str, Any] = {}
        """By job id, the requests that were stopped in a child, until an observer takes them."""

    @hookimpl
    def wrap_attempt(self, execution: Execution) -> contextlib.AbstractContextManager[None] | None:
        # A worker waits for a child process on a loop, and runs any other job on its own thread.
        if execution.function is self._function and asyncio._get_running_loop() is not None:
            return self._around_child(execution)
        return None

    @hookimpl
    def wrap_execution(self, execution: Execution) -> None:
        if execution.function is self._function and self._node.concurrency is None:  # In a child.
            self._node.hostname = execution.headers.get(_HOSTNAME, self._node.hostname)
            if revoked := execution.headers.get(_REVOKED):
                state.revoked.add(revoked)

    @contextlib.contextmanager
    def _around_child(self, execution: Execution) -> Iterator[None]:
        """Lets `inspect` and `revoke` find a job that runs in a child."""
        celery = self._node.app
        try:
            message = Envelope.of(execution.job, celery).message(celery, *execution.arguments())
            request = request_for(celery, message, self._node.hostname)
        except Exception:  # The child refuses it, with the cause.
            yield
            return
        execution.headers[_HOSTNAME] = self._node.hostname
        if request.id in state.revoked or _has_revoked_stamp(request):
            execution.headers[_REVOKED] = request.id
        request.time_start, request.worker_pid = time.time(), os.getpid()
        request.kill_child = execution.cancel
        state.task_accepted(request)
        try:
            yield
        finally:
            state.task_ready(request)
        error = execution.error
        # One of ours has no traceback, unlike a task's own exception of the same name.
        kind = error.type if error and not error.traceback else None
        if error and error.type == limits.HardTimeLimit.__name__:
            kind = _TIMEOUT
        if _asks_for_requeue(request.task, kind):
            raise RetryLater(1, error.message if error else "", spend_retry=False)
        if kind in (_TIMEOUT, _CRASHED) or (error is None and execution.job.cancelled):
            self._killed[execution.job.id] = request

    @hookimpl
    def on_cancel(self, event: JobEvent) -> None:
        request = self._killed.pop(event.id, None)
        was_running = request is not None
        if event.started_at is None:  # Else it has run to its end on a thread.
            request = self._request_without_arguments(event)
        if request is not None and not request._already_revoked:
            reason = "terminated" if was_running else "revoked"
            request._announce_revoked(reason, was_running, None, False)

    @hookimpl
    def on_dead_letter(self, event: JobEvent) -> None:
        request = self._killed.pop(event.id, None)
        was_running = request is not None
        if not was_running and (event.reason in _NOT_TO_TELL or event.started_at):
            return
        cause = event.error.message if event.error else event.reason
        if event.reason == "unknown_task":
            self._tell_of_unknown_task(event)
        elif (request := request or self._request_without_arguments(event)) is None:
            return
        elif not was_running:
            kind = WorkerLostError if event.reason == "crashed" else InvalidTaskError
            _fail(request, kind(cause))
        elif event.reason == "timeout":
            seconds, _ = limits.time_limits(request.task, request.time_limits)
            request.on_failure(exception_info(TimeLimitExceeded(seconds)))
            request.on_timeout(False, seconds)
        else:
            request.acknowledged = True  # The job is a dead letter, so nothing is requeued.
            request.on_failure(exception_info(WorkerLostError(cause)))

    def _tell_of_unknown_task(self, event: JobEvent) -> None:
        if (envelope := Envelope.from_meta(event.meta)) is None:
            return
        celery, celery_id, error = self._node.app, event.meta[CELERY_ID], NotRegistered(event.task)
        context = Context(
            root_id=envelope.headers.get("root_id"),
            correlation_id=envelope.properties.get("correlation_id"),
            reply_to=envelope.properties.get("reply_to"),
        )
        celery.backend.mark_as_failure(celery_id, error, request=context)
        signals.task_unknown.send(
            sender=self._node,
            message=envelope.message(celery, (), {}),
            exc=error,
            name=event.task,
            id=celery_id,
        )

    def _request_without_arguments(self, event: JobEvent) -> Any:
        """An event lacks them, but has all that the backend and the canvas need."""
        celery = self._node.app
        envelope = Envelope.from_meta(event.meta)
        if envelope is None or event.task not in celery.tasks:
            return None
        return request_for(celery, envelope.message(celery, (), {}), self._node.hostname)


def _fail(request: Any, error: Exception) -> None:
    """`on_failure` may count on a requeue, or send a retry, which would lack the arguments."""
    task, info = request.task, exception_info(error)
    task.backend.mark_as_failure(
        request.id, error, request=request._context, store_result=request.store_errors
    )
    task.request_stack.push(request._context)
    try:
        signals.task_failure.send(
            sender=task,
            task_id=request.id,
            exception=error,
            args=request.args,
            kwargs=request.kwargs,
            traceback=info.traceback,
            einfo=info,
        )
    finally:
        task.request_stack.pop()


def _asks_for_requeue(task: Any, kind: str | None) -> bool:
    if not task.acks_late:
        return False
    if kind == _TIMEOUT:
        return not task.acks_on_timeout
    if task.retry_on_worker_lost:  # That comes first, and counts its retries.
        return False
    return kind == _CRASHED and bool(task.reject_on_worker_lost)


def _has_revoked_stamp(request: Any) -> bool:
    return any(
        value in state.revoked_stamps.get(name, ())
        for name, values in request.stamps.items()
        for value in (values if isinstance(values, list) else [values])
    )
