"""Runs a task of the Tasks API in a worker, with its context and Django's signals."""

import dataclasses
import inspect
import os
import socket
import traceback
from collections.abc import Callable
from typing import Any

from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from broker_sched import GiveUp, Retry, RetryLater, Skip, current_job
from broker_sched_django import results


def runner(task: Task, retry: Retry) -> Callable[..., Any]:
    """Returns the function to register. It has no hints, since Django converts no argument."""

    # `task_finished` is sent robustly: a receiver's failure must not undo a job that is done.
    def run(*args: Any, **kwargs: Any) -> Any:
        attempt = _Attempt(task, args, kwargs)
        try:
            task_started.send(attempt.sender, task_result=attempt.result)
            value = normalize_json(attempt.call())
        except (Exception, SystemExit) as error:
            if _is_final(error, retry):
                task_finished.send_robust(attempt.sender, task_result=attempt.failed(error))
            raise
        task_finished.send_robust(attempt.sender, task_result=attempt.succeeded(value))
        return value

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        attempt = _Attempt(task, args, kwargs)
        try:
            await task_started.asend(attempt.sender, task_result=attempt.result)
            value = normalize_json(await attempt.call())
        except (Exception, SystemExit) as error:
            if _is_final(error, retry):
                await task_finished.asend_robust(attempt.sender, task_result=attempt.failed(error))
            raise
        await task_finished.asend_robust(attempt.sender, task_result=attempt.succeeded(value))
        return value

    return run_async if inspect.iscoroutinefunction(task.func) else run


class _Attempt:
    """The running job as a `TaskResult`. No server is asked, so it lacks earlier attempts."""

    def __init__(self, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        job, now = current_job(), timezone.now()
        data = {"id": job.id, "queue": job.queue, "meta": job.meta, "args": args, "kwargs": kwargs}
        self._task = results.as_enqueued(task, data)
        self.sender = type(self._task.get_backend())
        self.result = dataclasses.replace(
            results.of_job(self._task, data),
            status=TaskResultStatus.RUNNING,
            started_at=now,
            last_attempted_at=now,
            # Django counts attempts by this list.
            worker_ids=[*[""] * (job.attempt - 1), f"{socket.gethostname()}:{os.getpid()}"],
        )

    def call(self) -> Any:
        context = [TaskContext(task_result=self.result)] if self._task.takes_context else []
        return self._task.func(*context, *self.result.args, **self.result.kwargs)

    def succeeded(self, value: Any) -> TaskResult:
        return results.with_value(self._finished(TaskResultStatus.SUCCESSFUL), value)

    def failed(self, error: BaseException) -> TaskResult:
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        trace = "".join(traceback.format_exception(error))
        errors = [TaskError(exception_class_path=path, traceback=trace)]
        return self._finished(TaskResultStatus.FAILED, errors=errors)

    def _finished(self, status: TaskResultStatus, **fields: Any) -> TaskResult:
        return dataclasses.replace(self.result, status=status, finished_at=timezone.now(), **fields)


def _is_final(error: BaseException, retry: Retry) -> bool:
    """Whether no retry will follow. The worker decides that later, where there are no arguments."""
    job = current_job()
    is_last = job.attempt > job.max_retries
    if isinstance(error, RetryLater):
        return is_last and error.spend_retry
    is_excluded = bool(retry.retry_on) and not isinstance(error, retry.retry_on)
    return is_last or is_excluded or isinstance(error, (GiveUp, Skip, retry.give_up_on))
