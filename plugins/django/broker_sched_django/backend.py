"""The backend for Django's Tasks API, which needs Django 6.0 or later."""

import contextlib
import difflib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any

from django.apps import apps
from django.core import checks
from django.db import connections

import broker_sched_django
from broker_sched import Blueprint, ConfigError, InvalidJob, Job, JobNotFound, JobStatus, Retry
from broker_sched import Task as AppTask
from broker_sched_django import conf, discovery, outbox

if not conf.HAS_TASKS_API:
    raise ImportError("the Tasks API needs Django 6.0 or later: use @app.task instead")

from django.tasks import Task, TaskResult, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils.json import normalize_json

from broker_sched_django import attempts, results

__all__ = ["BrokerSchedBackend"]

_OPTIONS = ("OUTBOX", "RETRY", "TIMEOUT", "EXECUTOR")

# Django makes a backend anew for each thread and asyncio task, so these cannot be its attributes.
_declared: dict[str, Task] = {}
"""Each task as its decorator made it, by its path."""
_registered: dict[str, tuple[Task, AppTask[..., Any, Any]]] = {}
"""The same, with the task of the app that runs it."""
_registering = threading.Lock()


class BrokerSchedBackend(BaseTaskBackend):
    """Makes a job of each task that is enqueued. The job's task is named by the function's path."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def validate_task(self, task: Task) -> None:
        """Django calls this as a task is defined, so a worker hears of it in any module."""
        super().validate_task(task)
        known = _declared.get(task.module_path)
        if known is None or known.func is not task.func:
            _declared[task.module_path] = task

    def enqueue(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TaskResult:
        job = self._job_of(task, args, kwargs)
        alias = self.options.get("OUTBOX")
        if alias and connections[alias].in_atomic_block:
            broker_sched_django.app.submit_in(connections[alias], job)
        else:
            broker_sched_django.app.submit(job)
        result = results.of_job(task, job.to_dict())
        task_enqueued.send(type(self), task_result=result)
        return result

    async def aenqueue(
        self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TaskResult:
        if self.options.get("OUTBOX"):  # Only the thread of the ORM knows of a transaction.
            return await super().aenqueue(task, args, kwargs)
        job = self._job_of(task, args, kwargs)
        await broker_sched_django.app.submit_async(job)
        result = results.of_job(task, job.to_dict())
        await task_enqueued.asend(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult:
        try:
            handle = broker_sched_django.app.job(result_id)
            with contextlib.suppress(JobNotFound):
                return self._result_of(handle.status())
            if alias := self.options.get("OUTBOX"):
                if job := outbox.waiting_job(alias, handle.id):
                    return results.of_job(self._task_of(job, job.get("task")), job)
                return self._result_of(handle.status())  # A relay may have moved it meanwhile.
        except (JobNotFound, InvalidJob):
            pass
        raise TaskResultDoesNotExist(result_id)

    def check(self, **_: Any) -> list[checks.CheckMessage]:
        errors = [
            checks.Error(f'TASKS["{self.alias}"]: {problem}', id="broker_sched.E002")
            for problem in self._problems()
        ]
        if not apps.is_installed("broker_sched_django"):
            message = f'TASKS["{self.alias}"] needs "broker_sched_django" in INSTALLED_APPS'
            errors.append(checks.Error(message, id="broker_sched.E003"))
        return errors

    def _problems(self) -> Iterator[str]:
        for key in self.options:
            if key not in _OPTIONS:
                close = difflib.get_close_matches(str(key).upper(), _OPTIONS, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"expected {', '.join(_OPTIONS)}"
                yield f"unknown option {key!r}; {hint}"
        alias = self.options.get("OUTBOX")
        if alias and (problem := outbox.problem_with(alias)):
            yield f"OUTBOX: {problem}"
        try:
            Blueprint().task(print, name="any", **self._task_options())  # type: ignore[call-overload]
        except conf.BadSetting:
            pass  # The check of BROKER_SCHED reports it.
        except ConfigError as error:
            yield str(error).removeprefix("task 'any': ")

    def _task_options(self) -> dict[str, Any]:
        """The options of `@app.task`. As in Django's own backends, the default is no retry."""
        defaults = conf.read()
        timeout: float | timedelta | None = self.options.get("TIMEOUT", defaults.get("TIMEOUT"))
        return {
            "retry": self.options.get("RETRY") or defaults.get("RETRY") or Retry(max_retries=0),
            "timeout": timeout,
            "executor": self.options.get("EXECUTOR"),
        }

    def _job_of(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Job:
        self.validate_task(task)
        registered, options = _register(_declared[task.module_path]), self._task_options()
        # These go with the job, since `using` may have chosen another backend than the task's own.
        fields = results.job_fields(task) | {"max_retries": options["retry"].max_retries}
        if options["timeout"] is not None:
            fields["timeout"] = options["timeout"]
        return registered.options(**fields).prepare(*normalize_json(args), **normalize_json(kwargs))

    def _result_of(self, status: JobStatus) -> TaskResult:
        return results.of_status(self._task_of(status.job or {}, status.task), status)

    def _task_of(self, job: Mapping[str, Any], name: str | None) -> Task:
        """Looks among the project's tasks, since a name from outside must not cause an import."""
        if name not in _declared:
            register_all(discovery.import_modules())
        if name not in _declared:
            raise TaskResultDoesNotExist(f"{name!r} is no task of the Tasks API in this project")
        return results.as_enqueued(_declared[name], job)


def configured_backends() -> list[BrokerSchedBackend]:
    return [each for each in task_backends.all() if isinstance(each, BrokerSchedBackend)]


def register_all(modules: Iterable[ModuleType]) -> None:
    """Gives the app every task of our backends, and those in the modules that `using` may send."""
    if not configured_backends():
        return
    for module in modules:
        for value in list(vars(module).values()):
            # `isinstance` would evaluate a lazy object, such as Celery's shared task.
            if issubclass(type(value), Task):
                _declared.setdefault(value.module_path, value)
    for task in list(_declared.values()):
        _register(task)


def _register(task: Task) -> AppTask[..., Any, Any]:
    """Returns the app's task that runs this one, and adds it to the app if it is new."""
    app = broker_sched_django.app
    with _registering:
        known = _registered.get(task.module_path)
        if known is not None and known[0].func is task.func:
            return known[1]
        own = task.get_backend()
        backend = own if isinstance(own, BrokerSchedBackend) else configured_backends()[0]
        options = backend._task_options()
        register = app.task(
            name=task.module_path,
            queue=task.queue_name,
            priority=results.priority_of(task.priority),
            **options,
        )
        registered: AppTask[..., Any, Any] = register(attempts.runner(task, options["retry"]))
        _registered[task.module_path] = task, registered
        return registered
