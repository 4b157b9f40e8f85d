"""Turns what a caller submits into messages, past the plugins that may change or refuse a job."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from broker_sched.amqp.topology import Names
from broker_sched.hooks.loading import Implementation, Plugins, hook_failed
from broker_sched.hooks.subjects import Publish, Request, Submission
from broker_sched.model import codec
from broker_sched.model.errors import ConfigError, InvalidJob
from broker_sched.model.job import DEFAULT_QUEUE, Job, needs_admission, new_id, read_job
from broker_sched.model.priority import Priority
from broker_sched.model.states import Reason
from broker_sched.model.times import to_seconds
from broker_sched.protocol.headers import (
    LIMITS,
    MOST_HEADER_BYTES,
    OPERATOR,
    SUBMITTED,
    TRACEPARENT,
    traceparent_in,
)
from broker_sched.protocol.message import Message, persistent
from broker_sched.settings import Settings
from broker_sched.tasks.context import CURRENT, stop_if_newly_cancelled
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.execution import as_plain_manager
from broker_sched.tasks.values import ANY, InvalidValue

T = TypeVar("T")
JobLike = Job | Mapping[str, Any]
JobMessage = tuple[str, Message]
"""A job's id, and the message that submits the job."""
AsyncRequest = Callable[[str, Mapping[str, Any], float | None], Awaitable[Any]]
"""Has a server carry out an operation, given its name, its parameters and a timeout."""

_IS_LOADING = contextvars.ContextVar("broker_sched.loading_plugins", default=False)
_TASK_DEFAULTS = "task_defaults"
_HOOK_THREADS = 32
log = logging.getLogger("broker_sched.plugins")

_LONGEST_HEADER_NAME = 255
_HEADER_OVERHEAD = 10
_NO_WRAPPER = contextlib.nullcontext()


class CheckedJob(NamedTuple):
    """A valid job with an id, and what its submitter knows about it."""

    job: Job
    has_own_priority: bool
    task: TaskDefinition | None = None
    """None if the submitter has only the task's name."""
    wants_task_defaults: bool = False
    """Whether a server is to be asked for the task's queue and priority."""

    def with_fair_key(self) -> "CheckedJob":
        """Writes into the job what its task's `fair_by` says, so that it need not cross a queue."""
        if self.task is None or self.task.fair_by is None:
            return self
        return self._replace(job=replace(self.job, fair_key=self.task.fair_key_for(self.job)))


class MessageBuilder:
    """Builds the messages of one client, or of a server that submits for its callers."""

    def __init__(self, settings: Settings) -> None:
        self.plugins: Sequence[object] = ()
        """An app's own plugins, which are loaded beside the installed ones."""
        self.inherit_meta: Sequence[str] = ()
        """The entries of `meta` that pass from a running job to what it submits."""
        self.operator = ""
        """The person who runs a command."""
        self._settings = settings
        self._names = Names(settings.namespace)
        self._hook_threads: dict[int, concurrent.futures.Executor] = {}
        """By process id, since a fork leaves the threads behind."""

    def check(self, given: str | JobLike, fields: Mapping[str, Any] = {}) -> CheckedJob:
        wanted = getattr(given, _TASK_DEFAULTS, False)
        if isinstance(given, Mapping) and _TASK_DEFAULTS in given:
            wanted, given = given[_TASK_DEFAULTS], {**given, _TASK_DEFAULTS: None}
        if _TASK_DEFAULTS in fields:
            wanted, fields = fields[_TASK_DEFAULTS], {**fields, _TASK_DEFAULTS: None}
        job = make_job(given, fields, self._settings.max_job_size)
        return CheckedJob(job, job.priority is not None, wants_task_defaults=bool(wanted))

    def build(self, jobs: Sequence[CheckedJob], request: Request) -> list[JobMessage]:
        """Calls the `before_submit` hooks for all jobs, then builds their messages."""
        for task in _tasks_to_look_up(jobs):
            jobs = _with_route(jobs, task, request("tasks.get", {"name": task}))
        if self.inherit_meta:
            jobs = list(map(self.with_inherited_meta, jobs))
        if self._before_submit:
            batch: dict[str, Any] = {}
            jobs = convert_each(jobs, lambda job: self._call_before_submit(job, request, batch))
        return convert_each(jobs, self.build_without_hooks)

    async def build_async(
        self, jobs: Sequence[CheckedJob], request_async: AsyncRequest
    ) -> list[JobMessage]:
        """`build` for an event loop.

        Hooks may block, so they run on threads. Those are not the loop's default threads, because
        a hook's request may need one of them to be free.
        """
        loop = asyncio.get_running_loop()

        def request(
            op: str, params: Mapping[str, Any] | None = None, *, timeout: float | None = None
        ) -> Any:
            async def answer() -> Any:
                return msgspec.to_builtins(await request_async(op, params or {}, timeout))

            return asyncio.run_coroutine_threadsafe(answer(), loop).result()

        for task in _tasks_to_look_up(jobs):
            route = await request_async("tasks.get", {"name": task}, None)
            jobs = _with_route(jobs, task, msgspec.to_builtins(route))
        if not self._before_submit:
            return self.build(jobs, request)
        jobs = list(map(self.with_inherited_meta, jobs))  # Here it shows that the task is async.
        pid = os.getpid()
        if pid not in self._hook_threads:
            # Not imported above, since that import fails once the main thread has ended.
            self._hook_threads[pid] = concurrent.futures.ThreadPoolExecutor(
                _HOOK_THREADS, "broker-sched-hooks"
            )
        build = functools.partial(self.build, jobs, request)
        context = contextvars.copy_context()
        return await loop.run_in_executor(self._hook_threads[pid], context.run, build)

    def with_inherited_meta(self, checked: CheckedJob) -> CheckedJob:
        if inherited := self.meta_to_pass_on(checked.job.meta):
            meta = inherited | (checked.job.meta or {})
            return checked._replace(job=replace(checked.job, meta=meta))
        return checked

    def meta_to_pass_on(self, own: Mapping[str, Any] | None) -> dict[str, Any]:
        """The chosen entries that a child lacks, from the job that the caller is running for."""
        if (parent := CURRENT.get(None)) is None:
            return {}
        names = [n for n in self.inherit_meta if n in parent.meta and n not in (own or {})]
        if names:  # Or a job that submits its successor would outrun every cancel by `meta`.
            stop_if_newly_cancelled(parent)
        return {name: ANY.to_data(parent.meta[name]) for name in names}

    def build_without_hooks(self, checked: CheckedJob) -> JobMessage:
        """Builds one message. A job that has to wait is addressed to the server, not a queue."""
        job, task = checked.with_fair_key().job, checked.task
        permits = task.permits_for(job) if task and task.limits else ()
        body = codec.encode(job)
        codec.check_limits(body, "job", self._settings.max_job_size)
        headers: dict[str, Any] = {SUBMITTED: time.time_ns() // 1_000_000}
        if permits:
            headers[LIMITS] = codec.encode(permits).decode()
        message = persistent(
            self._names.admit if permits or needs_admission(job) else self._names.jobs,
            job.queue or DEFAULT_QUEUE,
            body,
            priority=job.priority or int(Priority.MEDIUM),
            headers=headers,
        )
        return str(job.id), message

    def publishing(
        self, messages: Sequence[JobMessage], caller_headers: Mapping[Any, Any] | None = None
    ) -> AbstractContextManager[object]:
        """Returns the plugins' `wrap_publish` as one context manager, to publish inside.

        A server gives the headers of the caller that it submits for. The jobs continue that
        caller's trace even if no plugin makes spans.
        """
        if caller_headers and (traceparent := traceparent_in(caller_headers)):
            for _, message in messages:
                message.properties["headers"][TRACEPARENT] = traceparent
        publish = Publish(messages, caller_headers, self._settings)
        managers = []
        for plugin, hook in self._wrap_publish:
            try:
                manager = hook(publish)
            except Exception as error:
                raise hook_failed(plugin, "wrap_publish", error) from error
            if manager is not None:
                managers.append((plugin, manager))
            _check_published_headers(plugin, publish)
        return _enter_all(managers, publish) if managers else _NO_WRAPPER

    def request_headers(self) -> dict[str, str]:
        """Returns what the plugins add to a request. Call it in the context of whoever asks."""
        headers = {OPERATOR: self.operator} if self.operator else {}
        # Broken plugins are left out: an operator must be able to ask a server in spite of one.
        for plugin, hook in self._loaded.implementations("request_headers"):
            try:
                headers.update(hook(None) or {})
                check_headers(headers)
            except Exception as error:
                raise hook_failed(plugin, "request_headers", error) from error
        return headers

    @functools.cached_property
    def _loaded(self) -> Plugins:
        if _IS_LOADING.get():  # A plugin that is half imported would seem to have no hooks.
            raise ConfigError(
                "the plugins are still loading for this process's first submit: a signal handler "
                "or a plugin's import cannot submit meanwhile"
            )
        token = _IS_LOADING.set(True)
        try:
            return Plugins(self._settings, self.plugins)
        finally:
            _IS_LOADING.reset(token)

    @functools.cached_property
    def _before_submit(self) -> list[Implementation]:
        return self._loaded.checked().implementations("before_submit")

    @functools.cached_property
    def _wrap_publish(self) -> list[Implementation]:
        return self._loaded.checked().implementations("wrap_publish")

    def _call_before_submit(
        self, checked: CheckedJob, request: Request, batch: dict[str, Any]
    ) -> CheckedJob:
        # Checking makes a copy, which is needed since the jobs of one task share their `meta`.
        job = self.check(checked.job).job
        submission = Submission(job, self._settings, checked.has_own_priority, request, batch)
        for plugin, hook in self._before_submit:
            try:
                hook(submission)
            except InvalidJob as refusal:
                raise InvalidJob(f"plugin {plugin!r} refused the job: {refusal}") from None
            except Exception as error:
                raise hook_failed(plugin, "before_submit", error) from error
            try:
                submission.job = self.check(submission.job, {"id": checked.job.id}).job
            except InvalidJob as error:
                raise InvalidJob(f"after plugin {plugin!r}, {error}", error.reason) from None
        is_same_task = submission.job.task == checked.job.task
        return checked._replace(job=submission.job, task=checked.task if is_same_task else None)


def _tasks_to_look_up(jobs: Sequence[CheckedJob]) -> set[str]:
    return {checked.job.task for checked in jobs if checked.wants_task_defaults}


def _with_route(jobs: Sequence[CheckedJob], task: str, route: dict[str, Any]) -> list[CheckedJob]:
    """Fills in the queue and priority of the task's jobs that ask for it, and have none."""

    def routed(checked: CheckedJob) -> CheckedJob:
        job = checked.job
        job = replace(
            job, queue=job.queue or route["queue"], priority=job.priority or route["priority"]
        )
        return checked._replace(job=job, wants_task_defaults=False)

    return [routed(c) if c.wants_task_defaults and c.job.task == task else c for c in jobs]


@contextlib.contextmanager
def _enter_all(
    managers: list[tuple[str, AbstractContextManager[object]]], publish: Publish
) -> Iterator[None]:
    """Enters the plugins' context managers. How they exit cannot change what a submit reports."""
    with contextlib.ExitStack() as stack:
        for plugin, manager in managers:
            try:
                as_plain_manager(manager, "wrap_publish").__enter__()
            except Exception as error:
                raise hook_failed(plugin, "wrap_publish", error) from error
            stack.push(functools.partial(_exit, plugin, manager))
            _check_published_headers(plugin, publish)
        yield


def _exit(plugin: str, manager: AbstractContextManager[object], *exception: Any) -> None:
    try:
        manager.__exit__(*exception)
    except Exception:  # The jobs are sent, and a caller who saw this would submit them again.
        log.exception("plugin %r failed in wrap_publish, after the publish", plugin)


def _check_published_headers(plugin: str, publish: Publish) -> None:
    checked = None
    try:
        for job in publish._jobs or ():
            if job.headers != checked:
                check_headers(checked := job.headers)
    except ValueError as error:
        raise hook_failed(plugin, "wrap_publish", error) from None


def check_headers(headers: Mapping[Any, Any]) -> None:
    """Refuses what a worker could not read, or what would close the connection."""
    size = 0
    for name, value in headers.items():
        if not isinstance(name, str) or len(name.encode()) > _LONGEST_HEADER_NAME:
            raise ValueError(f"a header's name is text of up to {_LONGEST_HEADER_NAME} bytes")
        if not isinstance(value, str | int | float):
            raise ValueError(f"header {name!r} is {type(value).__name__}, not text or a number")
        size += len(f"{name}{value}".encode()) + _HEADER_OVERHEAD
    if size > MOST_HEADER_BYTES:
        raise ValueError(f"the headers are over the limit of {MOST_HEADER_BYTES:,} bytes")


def make_job(given: str | JobLike, fields: Mapping[str, Any], max_size: int) -> Job:
    """Returns a valid job with an id. Its values may be anything that pydantic writes as JSON."""
    if isinstance(given, Job):
        given = {name: getattr(given, name) for name in Job.__struct_fields__}
    elif isinstance(given, str):
        given = {"task": given}
    elif not isinstance(given, Mapping):
        hint = ": call its `prepare(...)`" if hasattr(given, "prepare") else ""
        raise InvalidJob(f"expected a task name, a Job or a dict, not {type(given).__name__}{hint}")
    data = {name: value for name, value in {**given, **fields}.items() if value is not None}
    for name in ("delay", "timeout", "debounce", "debounce_max"):
        if name in data:
            data[name] = in_seconds(data[name])
    if type(data.get("key")) is int:
        data["key"] = str(data["key"])
    if "unique" in data:
        data["unique"] = str(data["unique"])  # So that the error for `True` lists the choices.
    try:
        job = read_job(ANY.dump(data), max_size)
    except InvalidValue as invalid:
        raise InvalidJob(f"the job is invalid: {invalid}", Reason.INVALID_ARGUMENTS) from None
    return job if job.id else replace(job, id=new_id())


def in_seconds(duration: float | timedelta | str | None) -> float | None:
    try:
        seconds: float | None = to_seconds(duration)
    except ValueError as error:
        raise InvalidJob(f"{error}, not {str(duration)[:40]!r}") from None
    return seconds


def convert_each(items: Iterable[Any], convert: Callable[[Any], T]) -> list[T]:
    """Converts the items of one submit. If there are several, an error says which is invalid."""
    listed = list(items)
    converted: list[T] = []
    try:
        for item in listed:
            converted.append(convert(item))
    except InvalidJob as error:
        if len(listed) == 1:
            raise
        index = len(converted)
        raise InvalidJob(f"item {index}: {error}. No job was submitted", error.reason) from None
    return converted
