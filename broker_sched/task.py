"""A task as its submitters use it."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack

from msgspec.structs import replace

from broker_sched.client.handles import AsyncJobHandle, JobHandle
from broker_sched.client.session import cancel_by_key, submit_async
from broker_sched.client.submitting import CheckedJob, convert_each, make_job
from broker_sched.client.sync import Client
from broker_sched.model.errors import ConfigError, InvalidJob, nearest
from broker_sched.model.job import DEFAULT_QUEUE, Job, new_id
from broker_sched.model.priority import Priority
from broker_sched.protocol.requests import CancelOutcome
from broker_sched.tasks.definition import TaskDefinition

P = ParamSpec("P")
Called = TypeVar("Called", covariant=True)
R = TypeVar("R", covariant=True)


class Options(TypedDict, total=False):
    id: str
    queue: str
    priority: int | str
    timeout: float | timedelta
    max_retries: int
    description: str
    meta: Mapping[str, Any]
    key: str
    delay: float | timedelta
    run_at: datetime | str
    expires_at: datetime | str


class Task(Generic[P, Called, R]):
    """A registered function. Calling it runs the function here, and `submit` makes a job of it.

    `R` is a job's result. `Called` is what a direct call returns: a coroutine, for an `async def`.
    """

    def __init__(self, definition: TaskDefinition, client: Callable[[], Client]) -> None:
        if definition.function is not None:
            functools.update_wrapper(self, definition.function)
        self.name = definition.name
        self._definition = definition
        self._client = client
        self._has_own_priority = False
        self._template = Job(
            definition.name,
            queue=None if definition.queue == DEFAULT_QUEUE else definition.queue,
            priority=None if definition.priority == Priority.MEDIUM else definition.priority,
        )

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Called:
        if self._definition.function is None:
            raise ConfigError(f"task {self.name!r} has no function here: submit it instead")
        called: Called = self._definition.function(*args, **kwargs)
        return called

    def options(self, **options: Unpack[Options]) -> Self:
        """Returns a copy of the task whose jobs have these fields."""
        known = Options.__annotations__
        for name in options:
            if name not in known:
                raise InvalidJob(f"unknown option {name!r}{nearest(name, known)}")
        job = make_job(self._template, options, self._client()._settings.max_job_size)
        changed = copy.copy(self)
        changed._has_own_priority |= options.get("priority") is not None
        changed._template = replace(job, id=job.id if options.get("id") else self._template.id)
        return changed

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        """Returns the job as data with its id fixed, for `app.submit` after a database commit."""
        checked = self._checked_job(args, kwargs)
        # A job that is too large must fail now, and not after the caller's commit.
        self._client()._builder.build_without_hooks(checked)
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
        if self._template.id is not None or self._template.key is not None:
            raise InvalidJob(
                "many jobs cannot share one id or key: use app.submit_many with prepare"
            )
        client = self._client()
        adapter = self._definition.signature.result
        jobs = convert_each(calls, lambda call: self._checked_job(*_arguments(call)))
        ids = client._submit(jobs)
        return [JobHandle(client, job_id, adapter) for job_id in ids]

    def cancel(self, *, key: str) -> CancelOutcome:
        """Cancels this task's job with that key, even if it has not arrived yet."""
        return self._client().cancel(self.name, key=key)

    async def cancel_async(self, *, key: str) -> CancelOutcome:
        return await self._client()._run_async(cancel_by_key(self.name, key))

    def _checked_job(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CheckedJob:
        args, kwargs = self._definition.signature.dump(args, kwargs)
        job = replace(self._template, args=args, kwargs=kwargs, id=self._template.id or new_id())
        return CheckedJob(job, self._has_own_priority, self._definition)


def _arguments(call: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(call, tuple | list):
        return call, {}
    if isinstance(call, Mapping):
        return (), call
    raise InvalidJob(
        "expected a tuple of arguments, like (1,), or a dict of keyword arguments, "
        f"not {type(call).__name__}"
    )
