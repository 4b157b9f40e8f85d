"""A run of a workflow, as its submitter holds it."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from broker_sched.client.handles import AsyncJobHandle, JobHandle
from broker_sched.client.session import AwaitableClient, BlockingClient, ClientSession
from broker_sched.client.submitting import CheckedJob, MessageBuilder
from broker_sched.client.waiting import as_wait
from broker_sched.model import broadcast, codec, workflow
from broker_sched.model.errors import (
    BrokerUnavailable,
    InvalidJob,
    RequestFailed,
    ResultTimeout,
    RunFailed,
    ServerUnavailable,
)
from broker_sched.model.job import new_id
from broker_sched.model.states import State
from broker_sched.model.status import RunStatus
from broker_sched.protocol.requests import CancelOutcome
from broker_sched.tasks.values import ANY, InvalidValue


class _HasToDict(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


WorkflowLike = _HasToDict | Mapping[str, Any]


class RunRequest(NamedTuple):
    """A checked request that starts a run."""

    body: bytes
    extra_time: float
    """The seconds that the workflow's size adds to the timeout."""
    headers: Mapping[str, str]
    op: str = "runs.submit"


def run_request(
    given: WorkflowLike, params: Mapping[str, Any] | None, builder: MessageBuilder, **fields: Any
) -> RunRequest:
    """Checks a workflow before it is sent, on the caller's thread."""
    if not isinstance(given, Mapping) and not hasattr(given, "to_dict"):
        raise InvalidJob(f"expected a Workflow, or one as a dict, not {type(given).__name__}")
    data = dict(given) if isinstance(given, Mapping) else given.to_dict()
    data |= {name: value for name, value in fields.items() if value is not None}
    declared = data.get("params") or {}
    if params:
        data["params"] = {**declared, **params}
    try:
        body = ANY.dump({"id": new_id()} | data)
    except InvalidValue as invalid:
        raise InvalidJob(f"the workflow is invalid: {invalid}") from None
    checked = workflow.read_workflow(body)
    workflow.check(checked)
    if params:
        workflow.refuse_unknown_params(checked, declared, params)
    if builder.inherit_meta and _pass_meta_on(checked, builder):
        body = codec.encode(checked)
    return RunRequest(body, extra_time=len(checked.steps) / 1000, headers=builder.request_headers())


def broadcast_request(checked: CheckedJob, builder: MessageBuilder) -> RunRequest:
    job = builder.with_inherited_meta(checked).job
    try:
        broadcast.check(job)
    except ValueError as error:
        raise InvalidJob(str(error)) from None
    codec.check_limits(body := codec.encode(job), "job", builder._settings.max_job_size)
    return RunRequest(body, 0, builder.request_headers(), "jobs.broadcast")


def _pass_meta_on(run: workflow.WorkflowData, builder: MessageBuilder) -> bool:
    """Gives the run its submitter's chosen entries, and its steps the run's, if there are any."""
    meta = builder.meta_to_pass_on(run.meta) | (run.meta or {})
    if chosen := {name: meta[name] for name in builder.inherit_meta if name in meta}:
        run.meta = meta
        for step in run.steps.values():
            step.meta = chosen | (step.meta or {})
    return bool(chosen)


async def submit(session: ClientSession, request: RunRequest) -> str:
    run = await session.request(
        request.op, request.body, extra_time=request.extra_time, headers=request.headers
    )
    return str(run.id)


async def submit_async(
    client: AwaitableClient, given: WorkflowLike, params: Mapping[str, Any] | None, **fields: Any
) -> "AsyncRunHandle":
    request = run_request(given, params, client._builder, **fields)
    return AsyncRunHandle(client, await client._run_async(lambda session: submit(session, request)))


async def whole_status(session: ClientSession, run_id: str, *, results: bool = False) -> RunStatus:
    """Returns a run's status with all its steps, which a server sends page by page."""
    params = {"id": run_id, "results": results}
    status: RunStatus = await session.request("runs.get", params)
    while status.cursor is not None:
        page = await session.request("runs.get", params | {"cursor": status.cursor})
        status.steps += page.steps
        status.cursor = page.cursor
    return status


async def _has_ended(session: ClientSession, run_id: str) -> bool:
    """Waits a moment for the run's end. While no server answers, the run has not ended."""
    with contextlib.suppress(BrokerUnavailable, ServerUnavailable):
        try:
            params = {"id": run_id, "wait": 2, "limit": 0}
            status = await session.request("runs.get", params, timeout=5)
            return bool(status.state.is_final)
        except RequestFailed as error:
            if error.code != "unavailable":
                raise
            await asyncio.sleep(1)
    return False


async def _result(session: ClientSession, run_id: str, timeout: float | None) -> dict[str, Any]:
    try:
        async with asyncio.timeout(timeout):
            while not await _has_ended(session, run_id):
                pass
    except TimeoutError:
        raise ResultTimeout(f"run {run_id} did not finish within {timeout:g} s") from None
    status = await whole_status(session, run_id, results=True)
    if status.state is not State.SUCCEEDED:
        failed = [step for step in status.steps if step.state is State.FAILED and step.error]
        causes = [
            f"step {s.name!r}: {s.error.type}: {s.error.message}" for s in failed[:3] if s.error
        ]
        raise RunFailed("; ".join([f"run {run_id} {status.state}", *causes]), status)
    return {step.name: step.result for step in status.steps if step.state is State.SUCCEEDED}


class RunHandle:
    def __init__(self, client: BlockingClient, run_id: str) -> None:
        self.id = run_id
        self._client = client

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Waits for the end, and returns each step's result as JSON data, or raises `RunFailed`."""
        return self._client._run(as_wait(lambda session: _result(session, self.id, timeout)))

    def status(self) -> RunStatus:
        return self._client._run(lambda session: whole_status(session, self.id))

    def job(self, step: str) -> JobHandle[Any]:
        return JobHandle(self._client, workflow.job_id(self.id, step))

    def cancel(self) -> CancelOutcome:
        return self._client._run(lambda session: session.cancel("runs.cancel", id=self.id))

    def resume(self) -> None:
        """Repeats what did not succeed."""
        self._client._run(lambda session: session.request("runs.resume", {"id": self.id}))


class AsyncRunHandle:
    def __init__(self, client: AwaitableClient, run_id: str) -> None:
        self.id = run_id
        self._client = client

    async def result(self, timeout: float | None = None) -> dict[str, Any]:
        return await self._client._run_async(
            as_wait(lambda session: _result(session, self.id, timeout))
        )

    async def status(self) -> RunStatus:
        return await self._client._run_async(lambda session: whole_status(session, self.id))

    def job(self, step: str) -> AsyncJobHandle[Any]:
        return AsyncJobHandle(self._client, workflow.job_id(self.id, step))

    async def cancel(self) -> CancelOutcome:
        return await self._client._run_async(
            lambda session: session.cancel("runs.cancel", id=self.id)
        )

    async def resume(self) -> None:
        await self._client._run_async(
            lambda session: session.request("runs.resume", {"id": self.id})
        )
