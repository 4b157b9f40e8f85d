"""A task as its submitters use it."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack

from msgspec.structs import replace

from broker_sched.client.envelopes import make_job
from broker_sched.client.handles import AsyncJobHandle, JobHandle
from broker_sched.client.submitting import Draft, each_of, submit_async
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
    """Still the plain function when called. `R` is its result, and `Called` what a call returns."""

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
        """The same task with other fields for its jobs."""
        for name in options.keys() - Options.__annotations__.keys():
            raise InvalidJob(f"unknown option {name!r}{nearest(name, Options.__annotations__)}")
        job = make_job(self._template, options, self._client()._settings.max_job_size)
        changed = copy.copy(self)
        changed._has_own_priority |= options.get("priority") is not None
        changed._template = replace(job, id=job.id if options.get("id") else self._template.id)
        return changed

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        """The job as data with its id fixed, for `app.submit` after a database commit."""
        draft = self._draft(args, kwargs)
        self._client()._builder.build_without_hooks(
            draft
        )  # What is too large must fail before that.
        return draft.job

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[R]:
        """Returns once the broker has confirmed the job."""
        client = self._client()
        (job_id,) = client._submit([self._draft(args, kwargs)])
        return JobHandle(client, job_id, self._definition.signature.result)

    async def submit_async(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncJobHandle[R]:
        client = self._client()
        (job_id,) = await submit_async(client._builder, client, [self._draft(args, kwargs)])
        return AsyncJobHandle(client, job_id, self._definition.signature.result)

    def submit_many(
        self, calls: Iterable[tuple[Any, ...] | list[Any] | Mapping[str, Any]]
    ) -> list[JobHandle[R]]:
        """One job for each tuple of arguments, or dict of keyword arguments.

        It checks all first, then submits them without waiting for each confirm in turn.
        """
        if self._template.id is not None or self._template.key is not None:
            raise InvalidJob(
                "many jobs cannot share one id or key: use app.submit_many with prepare"
            )
        client, adapter = self._client(), self._definition.signature.result
        ids = client._submit(each_of(calls, lambda call: self._draft(*_arguments(call))))
        return [JobHandle(client, job_id, adapter) for job_id in ids]

    def cancel(self, *, key: str) -> CancelOutcome:
        """Cancels this task's job with that key, even if it has not arrived yet."""
        return self._client().cancel(self.name, key=key)

    async def cancel_async(self, *, key: str) -> CancelOutcome:
        return await self._client()._call(
            lambda session: session.cancel("jobs.cancel", task=self.name, key=key)
        )

    def _draft(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Draft:
        args, kwargs = self._definition.signature.dump(args, kwargs)
        job = replace(self._template, args=args, kwargs=kwargs, id=self._template.id or new_id())
        return Draft(job, self._has_own_priority, self._definition)


def _arguments(call: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(call, tuple | list):
        return call, {}
    if isinstance(call, Mapping):
        return (), call
    raise InvalidJob(
        "expected a tuple of arguments, like (1,), or a dict of keyword arguments, "
        f"not {type(call).__name__}"
    )
