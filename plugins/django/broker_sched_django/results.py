"""Translates between the Tasks API and jobs: a task into a job's fields, a job into a result."""

import bisect
import contextlib
import dataclasses
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend
from django.utils import timezone

from broker_sched import JobStatus, State

_META = "django_task"
"""The entry of a job's `meta` that holds what a job has no field for."""

_PRIORITY_STEPS = (-49, -9, 0, 1, 5, 10, 25, 50, 100)
"""Django's lowest priority for each of ours from 2 on. Most projects use small numbers."""

_ERROR_OF_STATE = {
    State.FAILED: "broker_sched.JobFailed",
    State.CANCELLED: "broker_sched.JobCancelled",
    State.EXPIRED: "broker_sched.JobExpired",
    State.SKIPPED: "broker_sched.JobSkipped",
}
_STATUS_OF_STATE = dict.fromkeys(_ERROR_OF_STATE, TaskResultStatus.FAILED) | {
    State.RUNNING: TaskResultStatus.RUNNING,
    State.SUCCEEDED: TaskResultStatus.SUCCESSFUL,
}


def priority_of(django_priority: int) -> int:
    """Maps -100 to 100 onto 1 to 10, and Django's default onto ours."""
    return 1 + bisect.bisect_right(_PRIORITY_STEPS, django_priority)


def job_fields(task: Task) -> dict[str, Any]:
    """The options for a job of this task, as it is enqueued now."""
    now = datetime.now(UTC)
    notes = {"backend": task.backend, "priority": task.priority, "enqueued_at": now.isoformat()}
    fields = {"queue": task.queue_name, "priority": priority_of(task.priority)}
    if (run_after := task.run_after) is not None:
        if timezone.is_naive(run_after):
            run_after = timezone.make_aware(run_after, timezone.get_default_timezone())
        notes["run_after"] = run_after.isoformat()
        if run_after > now:  # Otherwise the job need not pass through a server.
            fields["run_at"] = run_after
    return fields | {"meta": {_META: notes}}


def as_enqueued(task: Task, job: Mapping[str, Any]) -> Task:
    """The task as `using` had changed it. A job from a schedule or another client leaves it."""
    notes = _notes_of(job)
    # The settings may have lost that backend or queue since.
    with contextlib.suppress(InvalidTask, InvalidTaskBackend, TypeError):
        return task.using(
            priority=notes.get("priority"),
            queue_name=job.get("queue"),
            run_after=_read_time(notes.get("run_after")),
            backend=notes.get("backend"),
        )
    return task


def of_job(task: Task, job: Mapping[str, Any]) -> TaskResult:
    """The result of a job that has not started."""
    return TaskResult(
        task=task,
        id=job.get("id"),
        status=TaskResultStatus.READY,
        enqueued_at=_read_time(_notes_of(job).get("enqueued_at")),
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=job.get("args", []),
        kwargs=job.get("kwargs", {}),
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def of_status(task: Task, status: JobStatus) -> TaskResult:
    waiting = of_job(task, status.job or {})
    starts = [each.started_at for each in status.attempts if each.started_at]
    result = dataclasses.replace(
        waiting,
        id=status.id,
        status=_STATUS_OF_STATE.get(status.state, TaskResultStatus.READY),
        enqueued_at=waiting.enqueued_at or _local(status.submitted_at),
        started_at=_local(starts[0]) if starts else None,
        last_attempted_at=_local(starts[-1]) if starts else None,
        finished_at=_local(status.finished_at) if status.state.is_final else None,
        errors=_errors_of(status),
        worker_ids=[each.worker or "" for each in status.attempts],
    )
    return with_value(result, status.result)


def with_value(result: TaskResult, value: Any) -> TaskResult:
    object.__setattr__(result, "_return_value", value)  # Django's own backends have no other way.
    return result


def _errors_of(status: JobStatus) -> list[TaskError]:
    """One for each failed attempt, and one for an end that no attempt explains, like a cancel."""
    errors = [
        _task_error(each.error, each.reason)
        for each in status.attempts
        if each.state is State.FAILED and each.error
    ]
    if status.state in _ERROR_OF_STATE and not (errors and status.state is State.FAILED):
        cause = status.error.message if status.error else f"the job is {status.state}"
        errors.append(
            TaskError(exception_class_path=_ERROR_OF_STATE[status.state], traceback=cause)
        )
    return errors


def _task_error(error: Any, reason: str | None) -> TaskError:
    """A record has only the class's bare name, so its module is read from the traceback."""
    line = rf"^(?: +\| )?((?:[\w<>]+\.)*){re.escape(error.type)}(?::|$)"
    if modules := re.findall(line, error.traceback or "", re.MULTILINE):
        path = f"{modules[-1] or 'builtins.'}{error.type}"
    else:
        path = "builtins.TimeoutError" if reason == "timeout" else _ERROR_OF_STATE[State.FAILED]
    return TaskError(exception_class_path=path, traceback=error.traceback or error.message)


def _notes_of(job: Mapping[str, Any]) -> Mapping[str, Any]:
    meta = job.get("meta")
    notes = meta.get(_META) if isinstance(meta, dict) else None
    return notes if isinstance(notes, dict) else {}


def _read_time(text: Any) -> datetime | None:
    try:
        return _local(datetime.fromisoformat(text))
    except (TypeError, ValueError):
        return None


def _local(moment: datetime | None) -> datetime | None:
    """Without USE_TZ, Django's times are naive and in TIME_ZONE."""
    if moment is None or settings.USE_TZ:
        return moment
    naive: datetime = timezone.make_naive(moment, timezone.get_default_timezone())
    return naive
