"""Turns the children of a durable function into what a server can start."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from broker_sched.client import runs
from broker_sched.client.sync import Client
from broker_sched.durable.playback import Child
from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import Job
from broker_sched.model.journal import EntryKind
from broker_sched.protocol.headers import traceparent_in
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.values import ANY, ValueAdapter


class WithParams(NamedTuple):
    workflow: Any
    params: Mapping[str, Any]


class ChildBuilder:
    """Children pass the same checks and plugins as any submit, and inherit the same `meta`."""

    def __init__(self, client: Client, tasks: Mapping[str, TaskDefinition]) -> None:
        self._client = client
        self._builder = client._builder
        self._tasks = tasks

    def build(self, given: Sequence[Any], ids: Sequence[str | None]) -> list[Child]:
        pairs = list(zip(given, ids, strict=True))
        jobs = iter(self._jobs([pair for pair in pairs if not is_workflow(pair[0])]))
        return [self._run(*pair) if is_workflow(pair[0]) else next(jobs) for pair in pairs]

    def result_adapter(self, given: Any) -> ValueAdapter:
        task = None if is_workflow(given) else self._tasks.get(task_of(given))
        return ANY if task is None else task.signature.result

    def _jobs(self, pairs: Sequence[tuple[Any, str | None]]) -> list[Child]:
        checked = [self._builder.check(job, {"id": its} if its else {}) for job, its in pairs]
        if any(each.job.key is not None for each in checked):
            raise InvalidJob("a child has one parent, so it takes no key")
        messages = self._builder.build(checked, self._client.request)
        with self._builder.publishing(messages):
            return [
                Child(EntryKind.JOB, its, each.body, traceparent_in(each.properties["headers"]))
                for its, each in messages
            ]

    def _run(self, given: Any, run_id: str | None) -> Child:
        workflow, params = given if isinstance(given, WithParams) else (given, None)
        request = runs.run_request(workflow, params, self._builder, id=run_id)
        codec.check_limits(request.body, "child workflow", self._client._settings.max_job_size)
        run = codec.decode(request.body)
        if run.get("key") is not None:
            raise InvalidJob("a child has one parent, so it takes no key")
        return Child(EntryKind.RUN, run["id"], request.body, traceparent_in(request.headers))


def is_workflow(given: Any) -> bool:
    if isinstance(given, Mapping):
        return "steps" in given
    return isinstance(given, WithParams) or (
        hasattr(given, "to_dict") and not isinstance(given, Job)
    )


def task_of(job: Job | Mapping[str, Any] | str) -> str:
    return job.task if isinstance(job, Job) else job if isinstance(job, str) else job["task"]
