"""An app: its tasks, its hooks and its settings."""

import contextlib
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, ParamSpec, Protocol, Self, TypeVar, overload

from broker_sched.client.handles import JobHandle
from broker_sched.client.runs import RunHandle, WorkflowLike
from broker_sched.client.submitting import JobLike, in_seconds
from broker_sched.client.sync import Client
from broker_sched.model import codec, schedule
from broker_sched.model.errors import ConfigError, InvalidJob, nearest
from broker_sched.model.job import DEFAULT_QUEUE, Job
from broker_sched.model.limits import Limit
from broker_sched.model.priority import Priority
from broker_sched.model.retry import Retry
from broker_sched.protocol.fleet import Stats
from broker_sched.settings import LARGEST_SIZE, Settings, check_setting_names
from broker_sched.task import Task
from broker_sched.tasks.definition import TaskDefinition, default_name
from broker_sched.tasks.loading import BaseApp
from broker_sched.tasks.registry import Registry
from broker_sched.tasks.values import ANY
from broker_sched.workflow import Workflow

P = ParamSpec("P")
R = TypeVar("R")
H = TypeVar("H", bound=Callable[[], Any])

_DEFAULT_RETRY = Retry()
_SCHEDULE = codec.Reader(schedule.Schedule, "schedule")
_OPTIONS = (
    "name",
    "queue",
    "priority",
    "retry",
    "timeout",
    "executor",
    "executor_options",
    "limits",
)


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R, R]: ...


class App(BaseApp):
    """Takes any setting, and connects on first use.

    Workers import the modules in `include`, and load `plugins` beside the installed ones.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        include: Sequence[str] = (),
        plugins: Sequence[object] = (),
        **settings: Any,
    ) -> None:
        if name and "://" in name:
            raise ConfigError("App's first argument is its name: give the broker as url=")
        check_setting_names(settings)
        self.name = name
        self._registry = Registry(include, plugins)
        self._given = settings
        self._queues = {DEFAULT_QUEUE}
        self._made: dict[str, Client] = {}

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R, R]: ...
    @overload
    def task(
        self,
        *,
        name: str | None = ...,
        queue: str = ...,
        priority: int | str = ...,
        retry: Retry = ...,
        timeout: float | timedelta | None = ...,
        executor: str | None = ...,
        executor_options: Mapping[str, Any] | None = ...,
        limits: Sequence[Limit] = ...,
    ) -> _Decorator: ...
    def task(self, function: Any = None, /, **defaults: Any) -> Any:  # type: ignore[misc]
        """Registers a function as a task. Use it with or without parentheses."""

        def register(function: Callable[..., Any]) -> Task[..., Any, Any]:
            if not callable(function):
                raise ConfigError("@app.task takes a function; give its name as name=")
            named: dict[str, Any] = defaults | {
                "name": defaults.get("name") or default_name(function)
            }
            return self._register(function=function, **named)

        return register if function is None else register(function)

    def declare(
        self,
        name: str,
        *,
        executor: str,
        executor_options: Mapping[str, Any] | None = None,
        queue: str = DEFAULT_QUEUE,
        priority: int | str = Priority.MEDIUM,
        retry: Retry = _DEFAULT_RETRY,
        timeout: float | timedelta | None = None,
        limits: Sequence[Limit] = (),
    ) -> Task[..., Any, Any]:
        """Registers a task with no function, for an executor that needs none."""
        return self._register(
            name, None, queue, priority, retry, timeout, executor, executor_options, limits
        )

    def schedule(
        self,
        name: str,
        work: Task[..., Any, Any] | Job | Workflow,
        *,
        cron: str | None = None,
        every: float | timedelta | None = None,
        after_each: float | timedelta | None = None,
        timezone: str = "UTC",
        misfire: Literal["skip", "once", "catch_up"] = "once",
        max_catch_up: int = 100,
        overlap: Literal["allow", "skip", "queue", "replace"] = "allow",
    ) -> None:
        """Declares a recurring task, job from `prepare`, or workflow. `server APP` syncs it."""
        if name in self._registry.schedules:
            raise ConfigError(f"two schedules are named {name!r}")
        fields = {"name": name, "cron": cron, "timezone": str(timezone), "overlap": overlap}
        missed = {"misfire": misfire, "max_catch_up": max_catch_up}
        try:
            timing = {"every": in_seconds(every), "after_each": in_seconds(after_each)}
            data = ANY.dump(fields | timing | missed | _as_work(work))
            self._registry.schedules[name] = schedule.check(_SCHEDULE.read(data, LARGEST_SIZE))
        except InvalidJob as error:
            raise ConfigError(str(error)) from None

    def on_worker_start(self, hook: H) -> H:
        """Runs before the first job, in each worker process and in each of its children."""
        self._registry.start_hooks.append(hook)
        return hook

    def on_worker_stop(self, hook: H) -> H:
        """Runs after the last job, wherever the start hooks ran."""
        self._registry.stop_hooks.append(hook)
        return hook

    def submit(self, job: JobLike) -> JobHandle[Any]:
        """Submits a job from `prepare`."""
        return self._typed(job, self._client().submit(job))

    def submit_many(self, jobs: Iterable[JobLike]) -> list[JobHandle[Any]]:
        """Submits jobs from `prepare`, of any tasks."""
        jobs = list(jobs)
        return list(map(self._typed, jobs, self._client().submit_many(jobs)))

    def job(self, job_id: object) -> JobHandle[Any]:
        """A handle for a job that was submitted elsewhere. Its result is plain JSON data."""
        return self._client().job(job_id)

    def submit_run(
        self,
        workflow: WorkflowLike,
        params: Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        key: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> RunHandle:
        """Starts a workflow. Returns once a server has stored all of it."""
        return self._client().submit_run(workflow, params, id=id, key=key, meta=meta)

    def get_run(self, run_id: object) -> RunHandle:
        return self._client().get_run(run_id)

    def stats(self, *, window: float | timedelta = 86_400, queue: str | None = None) -> Stats:
        return self._client().stats(window=window, queue=queue)

    @contextlib.contextmanager
    def running(self, *, concurrency: int = 8, grace: float = 60) -> Iterator[Self]:
        """Embeds a worker and a server, and a private broker if no other is found.

        At the end it works the queues off and drains, within `grace` seconds.
        """
        from broker_sched.embedded import embed  # Submitters should not pay for its imports.

        with embed(self, concurrency, grace), self._client():
            yield self

    @property
    def _settings(self) -> Settings:
        return self._client()._settings

    def _client(self) -> Client:
        """Made late, so that importing an app reads no settings."""
        if not self._made:
            client = Client(**self._given)
            client._queues, client._builder.plugins = self._queues, self._registry.plugins
            self._made.setdefault("client", client)  # Atomic, and safe in a fork, unlike a lock.
        return self._made["client"]

    def _register(
        self,
        name: str,
        function: Callable[..., Any] | None,
        queue: str = DEFAULT_QUEUE,
        priority: int | str = Priority.MEDIUM,
        retry: Retry = _DEFAULT_RETRY,
        timeout: float | timedelta | None = None,
        executor: str | None = None,
        executor_options: Mapping[str, Any] | None = None,
        limits: Sequence[Limit] = (),
        **unknown: Any,
    ) -> Task[..., Any, Any]:
        for option in unknown:
            raise ConfigError(
                f"task {name!r}: unknown option {option!r}{nearest(option, _OPTIONS)}"
            )
        definition = TaskDefinition(
            name,
            function,
            queue,
            priority,
            retry,
            in_seconds(timeout),
            executor,
            executor_options or {},
            limits,
        )
        self._registry.add(definition)
        self._queues.add(definition.queue)
        return Task(definition, self._client)

    def _typed(self, job: JobLike, handle: JobHandle[Any]) -> JobHandle[Any]:
        name = job.task if isinstance(job, Job) else job["task"]
        if task := self._registry.tasks.get(name):
            handle._adapter = task.signature.result
        return handle


def _as_work(work: object) -> dict[str, Any]:
    if isinstance(work, Workflow):
        return {"workflow": work.to_dict()}
    job = work.prepare() if isinstance(work, Task) else work
    if not isinstance(job, Job):
        raise InvalidJob(f"a schedule starts a task, a prepared job or a workflow, not {work!r}")
    return {"job": job.to_dict() | {"id": None}}
