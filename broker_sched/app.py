"""An app: its tasks, its hooks and its settings."""

import asyncio
import contextlib
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any, Literal, Self, TypeVar

from msgspec.structs import replace

from broker_sched.blueprint import Blueprint, Options, TaskOwner, define, refuse_stray_blueprints
from broker_sched.client import runs
from broker_sched.client.handles import AsyncJobHandle, JobHandle, checked_id
from broker_sched.client.runs import AsyncRunHandle, RunHandle, WorkflowLike
from broker_sched.client.session import build_async, submit_async
from broker_sched.client.submitting import JobLike, convert_each, in_seconds
from broker_sched.client.sync import Client
from broker_sched.durable.children import task_of
from broker_sched.durable.running import Runner
from broker_sched.model import codec, schedule
from broker_sched.model.errors import ConfigError, InvalidJob
from broker_sched.model.job import Job, read_queue_name
from broker_sched.model.retry import Retry
from broker_sched.protocol.fleet import Stats
from broker_sched.settings import LARGEST_SIZE, Settings, check_setting_names
from broker_sched.task import Binding, Task
from broker_sched.tasks.loading import BaseApp, parse
from broker_sched.tasks.registry import Registry
from broker_sched.tasks.values import ANY
from broker_sched.transactional import inserting
from broker_sched.workflow import Workflow

H = TypeVar("H", bound=Callable[[], Any])
Handle = TypeVar("Handle", JobHandle[Any], AsyncJobHandle[Any])
Work = Task[..., Any, Any] | Job | Workflow

_SCHEDULE = codec.Reader(schedule.Schedule, "schedule")


class App(TaskOwner, BaseApp):
    """Takes any setting, and connects on first use.

    `include` has blueprints, and the names of modules that workers import. Workers load `plugins`
    beside the installed ones. `queue`, `priority`, `retry` and `timeout` are the tasks' defaults.
    The entries of `meta` that `inherit_meta` names pass from a job to what it submits.
    `queues` are declared and consumed beside those that the tasks name. `import_path` is the
    `module:attribute` by which the child processes of `running()` load the app.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        include: Sequence[str | Blueprint] = (),
        plugins: Sequence[object] = (),
        queue: str | None = None,
        priority: int | str | None = None,
        retry: Retry | None = None,
        timeout: float | timedelta | None = None,
        inherit_meta: Sequence[str] = (),
        queues: Sequence[str] = (),
        import_path: str | None = None,
        **settings: Any,
    ) -> None:
        if name and "://" in name:
            raise ConfigError("App's first argument is its name: give the broker as url=")
        check_setting_names(settings)
        self._set_defaults(queue=queue, priority=priority, retry=retry, timeout=timeout)
        modules, blueprints = _sort_includes(include)
        self.name = name
        self._registry = Registry(modules, plugins, refuse_stray_blueprints)
        self._given = settings
        self._inherit_meta = _entry_names(inherit_meta)
        self._registry.further_queues = _queue_names(queues)
        self._queues = set(self._registry.queues())
        self._locator = parse(import_path) if import_path else None
        self._made: dict[str, Client] = {}
        for blueprint in blueprints:
            blueprint._include_in(self._register)

    def schedule(
        self,
        name: str,
        work: Work,
        *,
        cron: str | None = None,
        every: float | timedelta | None = None,
        after_each: float | timedelta | None = None,
        timezone: str = "UTC",
        misfire: Literal["skip", "once", "catch_up"] = "once",
        max_catch_up: int = 100,
        overlap: Literal["allow", "skip", "queue", "replace"] = "allow",
        dialect: Literal["spring", "quartz", "aws"] | None = None,
        broadcast: bool = False,
    ) -> None:
        """Declares a recurring task, job from `prepare`, or workflow. `server APP` syncs it."""
        fields = {"name": name, "cron": cron, "timezone": str(timezone), "overlap": overlap}
        missed = {"misfire": misfire, "max_catch_up": max_catch_up}
        try:
            timing = {
                "every": in_seconds(every),
                "after_each": in_seconds(after_each),
                "dialect": dialect,
            }
            if broadcast:
                work = self._for_every_worker(work)
            data = ANY.dump(fields | timing | missed | _as_work(work) | {"broadcast": broadcast})
            checked = schedule.check(_SCHEDULE.read(data, LARGEST_SIZE))
        except InvalidJob as error:
            raise ConfigError(str(error)) from None
        self._registry.add_schedule(checked)
        if warning := schedule.warning_of(checked):
            warnings.warn(f"schedule {name!r}: {warning}", stacklevel=2)

    def on_load(self, hook: H) -> H:
        """Runs once where a worker or server loads the app, after the imports of `include`.

        It may add tasks and schedules. A process that only submits never calls it.
        """
        self._registry.load_hooks.append(hook)
        return hook

    def on_worker_start(self, hook: H) -> H:
        """Runs before the first job, in each worker process and in each of its children."""
        self._registry.add_hook(self._registry.start_hooks, hook)
        return hook

    def on_worker_stop(self, hook: H) -> H:
        """Runs after the last job, wherever the start hooks ran."""
        self._registry.add_hook(self._registry.stop_hooks, hook)
        return hook

    def submit(self, job: JobLike) -> JobHandle[Any]:
        """Submits a job from `prepare`."""
        return self._typed(job, self._client().submit(job))

    def submit_many(self, jobs: Iterable[JobLike]) -> list[JobHandle[Any]]:
        """Submits jobs from `prepare`, of any tasks."""
        jobs = list(jobs)
        return list(map(self._typed, jobs, self._client().submit_many(jobs)))

    def submit_in(self, connection: Any, job: JobLike) -> JobHandle[Any]:
        """Submits a job from `prepare` if and when the connection's transaction commits."""
        client = self._client()
        messages = client._builder.build([client._builder.check(job)], client.request)
        ((job_id, message),) = messages
        with client._builder.publishing(messages):
            inserting.insert(connection, message)
        return self._typed(job, JobHandle[Any](client, job_id)._in_outbox())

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

    # The twins for an event loop, of the calls that block or whose handles do

    async def submit_async(self, job: JobLike) -> AsyncJobHandle[Any]:
        return (await self.submit_many_async([job]))[0]

    async def submit_many_async(self, jobs: Iterable[JobLike]) -> list[AsyncJobHandle[Any]]:
        client, jobs = self._client(), list(jobs)
        ids = await submit_async(client, convert_each(jobs, client._builder.check))
        handles: list[AsyncJobHandle[Any]] = [AsyncJobHandle(client, job_id) for job_id in ids]
        return list(map(self._typed, jobs, handles))

    async def submit_in_async(self, connection: Any, job: JobLike) -> AsyncJobHandle[Any]:
        client = self._client()
        messages = await build_async(client, [client._builder.check(job)])
        ((job_id, message),) = messages
        with client._builder.publishing(messages):
            await inserting.insert_async(connection, message)
        return self._typed(job, AsyncJobHandle[Any](client, job_id)._in_outbox())

    def job_async(self, job_id: object) -> AsyncJobHandle[Any]:
        return AsyncJobHandle(self._client(), checked_id(job_id))

    async def submit_run_async(
        self,
        workflow: WorkflowLike,
        params: Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        key: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> AsyncRunHandle:
        return await runs.submit_async(self._client(), workflow, params, id=id, key=key, meta=meta)

    def get_run_async(self, run_id: object) -> AsyncRunHandle:
        return AsyncRunHandle(self._client(), checked_id(run_id))

    async def stats_async(
        self, *, window: float | timedelta = 86_400, queue: str | None = None
    ) -> Stats:
        return await self._client()._run_async(lambda session: session.stats(window, queue))

    @contextlib.asynccontextmanager
    async def running_async(
        self, *, concurrency: int = 8, grace: float = 60
    ) -> AsyncIterator[Self]:
        running = self.running(concurrency=concurrency, grace=grace)
        await asyncio.to_thread(running.__enter__)
        try:
            yield self
        except BaseException as error:
            await asyncio.to_thread(running.__exit__, type(error), error, error.__traceback__)
            raise
        await asyncio.to_thread(running.__exit__, None, None, None)

    @property
    def _settings(self) -> Settings:
        return self._client()._settings

    def _client(self) -> Client:
        """Made late, so that importing an app reads no settings."""
        if not self._made:
            client = Client(**self._given)
            client._queues, client._builder.plugins = self._queues, self._registry.plugins
            client._builder.inherit_meta = self._inherit_meta
            self._made.setdefault("client", client)  # Atomic, and safe in a fork, unlike a lock.
        return self._made["client"]

    def _add(
        self, name: str, function: Callable[..., Any] | None, options: Options
    ) -> Task[..., Any, Any]:
        return Task(self._register(name, function, options))

    def _register(
        self, name: str, function: Callable[..., Any] | None, options: Options
    ) -> Binding:
        definition = define(name, function, self._defaults | options)
        if definition.is_durable:
            runner = Runner(definition, self._client, self._registry.tasks)
            definition.call = runner.call_async if definition.is_async else runner.call
        self._registry.add(definition)
        self._queues.add(definition.queue)
        return Binding(definition, self._client)

    def _for_every_worker(self, work: Work) -> Work:
        """Takes out of a job what `prepare` has written into it for a single run."""
        job = work._for_ticks() if isinstance(work, Task) else work
        if not isinstance(job, Job) or (task := self._registry.tasks.get(job.task)) is None:
            return work
        queue = None if job.queue == task.queue else job.queue
        return replace(job, queue=queue, fair_key=None if task.fair_by else job.fair_key)

    def _typed(self, job: JobLike, handle: Handle) -> Handle:
        if task := self._registry.tasks.get(task_of(job)):
            handle._adapter = task.signature.result
        return handle


def _sort_includes(include: Any) -> tuple[list[str], list[Blueprint]]:
    """The names of the modules in `include`, and its blueprints."""
    if isinstance(include, list) and all(isinstance(each, str) for each in include):
        return include, []  # The list itself, since its owner may yet add to it.
    modules, blueprints = [], []
    for each in [include] if isinstance(include, str | Blueprint | ModuleType) else include or ():
        if isinstance(each, Blueprint):
            blueprints.append(each)
        elif isinstance(each, str):
            modules.append(each)
        else:
            raise ConfigError(f"include takes blueprints and the names of modules, not {each!r}")
    return modules, list(dict.fromkeys(blueprints))


def _as_work(work: object) -> dict[str, Any]:
    if isinstance(work, Workflow):
        return {"workflow": work.to_dict()}
    job = work._for_ticks() if isinstance(work, Task) else work
    if not isinstance(job, Job):
        raise InvalidJob(f"a schedule starts a task, a prepared job or a workflow, not {work!r}")
    return {"job": job.to_dict() | {"id": None}}


def _queue_names(given: Any) -> list[str]:
    if not isinstance(given, list | tuple) or not all(isinstance(name, str) for name in given):
        raise ConfigError(f'queues is a list of names, like ["mail"], not {given!r}')
    try:
        return [read_queue_name(name) for name in given]
    except ValueError as error:
        raise ConfigError(f"queues: {error}") from None


def _entry_names(given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f'inherit_meta is a list of names, like ["tenant"], not {given!r}')
    return names
