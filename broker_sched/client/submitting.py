"""From a job to its message, past the plugins that may change or refuse it."""

import asyncio
import contextvars
import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import msgspec

from broker_sched.amqp.topology import Names
from broker_sched.builtin import tracing
from broker_sched.client.envelopes import Envelope, JobLike, make_job, one_of_many, seal
from broker_sched.client.handles import Awaits
from broker_sched.hooks.loading import Implementation, Plugins
from broker_sched.hooks.subjects import Request, Submission
from broker_sched.model.errors import ConfigError, InvalidJob
from broker_sched.model.job import Job
from broker_sched.settings import Settings
from broker_sched.tasks.definition import TaskDefinition

T = TypeVar("T")
Ask = Callable[[str, Mapping[str, Any], float | None], Awaitable[Any]]

_HOOK_THREADS = 32


class Draft(NamedTuple):
    """A valid job with an id."""

    job: Job
    has_own_priority: bool
    task: TaskDefinition | None = None


class MessageBuilder:
    def __init__(self, settings: Settings) -> None:
        self.plugins: Sequence[object] = ()
        """An app's own, beside the installed ones."""
        self._settings = settings
        self._names = Names(settings.namespace)
        self._threads: dict[int, ThreadPoolExecutor] = {}
        """By process id, since a fork leaves the threads behind."""

    def draft(self, given: str | JobLike, fields: Mapping[str, Any] = {}) -> Draft:
        job = make_job(given, fields, self._settings.max_job_size)
        return Draft(job, job.priority is not None)

    def build_without_hooks(self, draft: Draft) -> Envelope:
        job, _, task = draft
        needs = task.permits_for(job) if task and task.limits else ()
        return seal(job, self._names, self._settings.max_job_size, needs)

    def build(self, drafts: Sequence[Draft], request: Request) -> list[Envelope]:
        if self._hooks:
            batch: dict[str, Any] = {}
            drafts = each_of(drafts, lambda draft: self._offer(draft, request, batch))
        return each_of(drafts, self.build_without_hooks)

    async def build_async(self, drafts: Sequence[Draft], ask: Ask) -> list[Envelope]:
        """Hooks may block, so they get threads: not the loop's own, which their requests need."""
        loop = asyncio.get_running_loop()

        def request(
            op: str, params: Mapping[str, Any] | None = None, *, timeout: float | None = None
        ) -> Any:
            async def answer() -> Any:
                return msgspec.to_builtins(await ask(op, params or {}, timeout))

            return asyncio.run_coroutine_threadsafe(answer(), loop).result()

        if not self._hooks:
            return self.build(drafts, request)
        if (pid := os.getpid()) not in self._threads:
            self._threads[pid] = ThreadPoolExecutor(_HOOK_THREADS, "broker-sched-hooks")
        seal = functools.partial(self.build, drafts, request)
        return await loop.run_in_executor(self._threads[pid], contextvars.copy_context().run, seal)

    @functools.cached_property
    def _hooks(self) -> list[Implementation]:
        return Plugins(self._settings, self.plugins).checked().implementations("before_submit")

    def _offer(self, draft: Draft, request: Request, batch: dict[str, Any]) -> Draft:
        # A copy, since jobs from one template share its `meta`.
        job = self.draft(draft.job).job
        submission = Submission(job, self._settings, draft.has_own_priority, request, batch)
        for plugin, hook in self._hooks:
            try:
                hook(submission)
            except InvalidJob as refusal:
                raise InvalidJob(f"plugin {plugin!r} refused the job: {refusal}") from None
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise ConfigError(f"plugin {plugin!r} failed in before_submit: {cause}") from error
            try:
                submission.job = self.draft(submission.job, {"id": draft.job.id}).job
            except InvalidJob as error:
                raise InvalidJob(f"after plugin {plugin!r}, {error}", error.reason) from None
        is_same_task = submission.job.task == draft.job.task
        return draft._replace(job=submission.job, task=draft.task if is_same_task else None)


def each_of(items: Iterable[Any], convert: Callable[[Any], T]) -> list[T]:
    """An error names the item, if there are several."""
    listed = list(items)
    converted: list[T] = []
    try:
        for item in listed:
            converted.append(convert(item))
    except InvalidJob as error:
        raise (one_of_many(len(converted), error) if listed[1:] else error) from None
    return converted


async def submit_async(
    builder: MessageBuilder, client: Awaits, drafts: Sequence[Draft]
) -> list[str]:
    envelopes = await builder.build_async(
        drafts, lambda *request: client._call(lambda session: session.request(*request))
    )
    with tracing.publishing(envelopes):
        await client._call(lambda session: session.submit(envelopes))
    return [job_id for job_id, _ in envelopes]
