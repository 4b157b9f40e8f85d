"""A task as its submitters use it."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Generic, Literal, ParamSpec, Self, TypedDict, TypeVar, Unpack

from msgspec.structs import replace

from broker_sched.client import runs
from broker_sched.client.handles import AsyncJobHandle, JobHandle
from broker_sched.client.runs import AsyncRunHandle, RunHandle
from broker_sched.client.session import cancel_by_key, submit_async
from broker_sched.client.submitting import CheckedJob, convert_each, make_job
from broker_sched.client.sync import Client
from broker_sched.model.errors import ConfigError, InvalidJob, nearest
from broker_sched.model.job import DEFAULT_QUEUE, Job, check_key_options, new_id
from broker_sched.model.priority import Priority
from broker_sched.protocol.requests import CancelOutcome
from broker_sched.settings import LARGEST_SIZE
from broker_sched.tasks.definition import TaskDefinition

P = ParamSpec("P")
Called = TypeVar("Called", covariant=True)
R = TypeVar("R", covariant=True)
T = TypeVar("T", bound="Task[..., Any, Any]")


class Options(TypedDict, total=False):
    id: str
    queue: str
    priority: int | str
    timeout: float | timedelta
    max_retries: int
    description: str
    meta: Mapping[str, Any]
    key: str | int
    delay: float | timedelta
    run_at: datetime | str
    expires_at: datetime | str
    unique: Literal["retained", "unfinished", "unstarted"]
    debounce: float | timedelta
    debounce_max: float | timedelta
    fair_key: str | int


class Binding:
    """Ties a task, and its copies from `options`, to an app. A blueprint's has none at first."""

    def __init__(self, definition: TaskDefinition, client: Callable[[], Client] | None) -> None:
        self.definition = definition
        self.client = client
        self.template = Job(
            definition.name,
            queue=None if definition.queue == DEFAULT_QUEUE else definition.queue,
            priority=None if definition.priority == Priority.MEDIUM else definition.priority,
        )
        self.key_options = definition.key_options
        """Kept out of the template, since a step or a tick has no key, and runs without them."""

    def become(self, other: "Binding") -> None:
        vars(self).update(vars(other))


class Task(Generic[P, Called, R]):
    """A registered function. Calling it runs the function here, and `submit` makes a job of it.

    `R` is a job's result. `Called` is what a direct call returns: a coroutine, for an `async def`.
    """

    def __init__(self, binding: Binding) -> None:
        if (function := binding.definition.function) is not None:
            functools.update_wrapper(self, function, updated=())
            # Unlike `functools.wraps`, no attribute of the function may hide a method.
            attributes = getattr(function, "__dict__", {}).items()
            vars(self).update((k, v) for k, v in attributes if not hasattr(self, k))
            if sys.version_info >= (3, 12) and inspect.iscoroutinefunction(function):
                inspect.markcoroutinefunction(self)
        self.name = binding.definition.name
        self._binding = binding
        self._original = self
        self._options: dict[str, Any] = {}
        """The fields of a job that `options` has set."""

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Called:
        if self._definition.function is None:
            raise ConfigError(f"task {self.name!r} has no function here: submit it instead")
        called: Called = self._definition.function(*args, **kwargs)
        return called

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles a task by its name, as a function is, so that a process pool can call it."""
        if self._original is self:
            return str(getattr(self, "__qualname__", self.name))
        return _with_options, (self._original, self._options)

    def options(self, **options: Unpack[Options]) -> Self:
        """Returns a copy of the task whose jobs have these fields."""
        known = Options.__annotations__
        for name in options:
            if name not in known:
                raise InvalidJob(f"unknown option {name!r}{nearest(name, known)}")
        size = self._client()._settings.max_job_size if self._binding.client else LARGEST_SIZE
        fields = self._with_key_options(self._options | options)
        if fields.get("key") is None:  # A later call may give it, so only a submit can miss it.
            fields["key"] = "any"
        job = make_job(self._binding.template, fields, size)
        checked = {name: getattr(job, name) for name in options}
        if not options.get("id"):  # `make_job` has made one up.
            checked.pop("id", None)
        if "key" in options and options.get("key") is None:
            checked["key"] = None
        return _with_options(self, checked)

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        """Returns the job as data with its id fixed, for `app.submit` after a database commit."""
        builder = self._client()._builder
        checked = builder.with_inherited_meta(self._checked_job(args, kwargs)).with_fair_key()
        # A job that is too large must fail now, and not after the caller's commit.
        builder.build_without_hooks(checked)
        return checked.job

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[R]:
        """Returns once the broker has confirmed the job."""
        client = self._client()
        (job_id,) = client._submit([self._checked_job(args, kwargs)])
        return JobHandle(client, job_id, self._definition.signature.result)

    async def submit_async(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncJobHandle[R]:
        client = self._client()
        (job_id,) = await submit_async(client, [self._checked_job(args, kwargs)])
        return AsyncJobHandle(client, job_id, self._definition.signature.result)

    def submit_many(
        self, calls: Iterable[tuple[Any, ...] | list[Any] | Mapping[str, Any]]
    ) -> list[JobHandle[R]]:
        """Submits one job for each tuple of arguments, or dict of keyword arguments.

        It checks all jobs first, then submits them without waiting for each confirm.
        """
        client = self._client()
        adapter = self._definition.signature.result
        ids = client._submit(self._checked_jobs(calls))
        return [JobHandle(client, job_id, adapter) for job_id in ids]

    async def submit_many_async(
        self, calls: Iterable[tuple[Any, ...] | list[Any] | Mapping[str, Any]]
    ) -> list[AsyncJobHandle[R]]:
        client = self._client()
        adapter = self._definition.signature.result
        ids = await submit_async(client, self._checked_jobs(calls))
        return [AsyncJobHandle(client, job_id, adapter) for job_id in ids]

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> RunHandle:
        """Runs the task once in every live worker process. The run has a step for each."""
        client, request = self._client(), self._broadcast_request(args, kwargs)
        return RunHandle(client, client._run(lambda session: runs.submit(session, request)))

    async def broadcast_async(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncRunHandle:
        client, request = self._client(), self._broadcast_request(args, kwargs)
        run_id = await client._run_async(lambda session: runs.submit(session, request))
        return AsyncRunHandle(client, run_id)

    def cancel(self, *, key: str) -> CancelOutcome:
        """Cancels this task's job with that key, even if it has not arrived yet."""
        return self._client().cancel(self.name, key=key)

    async def cancel_async(self, *, key: str) -> CancelOutcome:
        return await self._client()._run_async(cancel_by_key(self.name, key))

    @property
    def _definition(self) -> TaskDefinition:
        return self._binding.definition

    @property
    def _template(self) -> Job:
        """The task's job, with no arguments."""
        return replace(self._binding.template, **self._options)

    def _client(self) -> Client:
        if self._binding.client is None:
            raise ConfigError(
                f"task {self.name!r} belongs to a Blueprint that no app has included in this "
                "process: first import the module that has App(include=[the_blueprint])"
            )
        return self._binding.client()

    def _checked_job(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CheckedJob:
        binding, options = self._binding, self._options
        args, kwargs = binding.definition.signature.dump(args, kwargs)
        if binding.key_options:
            options = self._with_key_options(options)
        job = replace(binding.template, args=args, kwargs=kwargs, **options)
        if job.key is None and (job.unique or job.debounce):
            try:
                check_key_options(job)
            except ValueError as error:
                raise InvalidJob(f"task {self.name!r}: {error}: use options(key=...)") from None
        job.id = job.id or new_id()
        return CheckedJob(job, options.get("priority") is not None, binding.definition)

    def _broadcast_request(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> runs.RunRequest:
        """Only a queue from `options` narrows the choice of workers, not the task's own."""
        checked = self._without_key_defaults()._checked_job(args, kwargs)
        checked.job.queue = self._options.get("queue")
        return runs.broadcast_request(checked, self._client()._builder)

    def _for_ticks(self) -> Job:
        """The job that a schedule starts. It has no key, so the task's key options are left out."""
        return self._without_key_defaults().prepare()

    def _without_key_defaults(self) -> "Task[..., Any, Any]":
        unset = dict.fromkeys(self._binding.key_options.keys() - self._options.keys())
        task: Task[..., Any, Any] = _with_options(self, unset)
        return task

    def _with_key_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Adds the task's own `unique` or `debounce`, except what the options rule out."""
        defaults = self._binding.key_options
        if options.get("unique") is not None:
            defaults = {}
        elif options.get("debounce") is not None:
            defaults = {k: v for k, v in defaults.items() if k != "unique"}
        elif "debounce" in options:
            defaults = {k: v for k, v in defaults.items() if k != "debounce_max"}
        return defaults | options

    def _checked_jobs(self, calls: Iterable[object]) -> list[CheckedJob]:
        if self._options.get("id") is not None or self._options.get("key") is not None:
            raise InvalidJob(
                "many jobs cannot share one id or key: use app.submit_many with prepare"
            )
        return convert_each(calls, lambda call: self._checked_job(*_arguments(call)))


def _with_options(task: T, options: dict[str, Any]) -> T:
    changed = copy.copy(task)
    changed._options = task._options | options
    return changed


def _arguments(call: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(call, tuple | list):
        return call, {}
    if isinstance(call, Mapping):
        return (), call
    raise InvalidJob(
        "expected a tuple of arguments, like (1,), or a dict of keyword arguments, "
        f"not {type(call).__name__}"
    )
