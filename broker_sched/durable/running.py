"""Runs one stretch of a durable function: claims the journal, calls the function, and ends."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from broker_sched.client.session import Work
from broker_sched.client.sync import Client
from broker_sched.durable.checkpoints import Checkpoints, writer_of
from broker_sched.durable.children import ChildBuilder
from broker_sched.durable.claims import claimer_of
from broker_sched.durable.playback import TOO_LONG, Leave, Misuse, Playback
from broker_sched.durable.steps import AsyncSteps, Saver, Steps
from broker_sched.model import codec
from broker_sched.model.errors import (
    BrokerUnavailable,
    InvalidJob,
    RequestFailed,
    ServerUnavailable,
    SubmitUnconfirmed,
    TooLargeForBroker,
)
from broker_sched.model.journal import Answer, Cancelled, Checkpoint, Claim, Entry, Grant
from broker_sched.model.outcome import EXPIRED, Outcome, describe, failure
from broker_sched.model.retry import Retry
from broker_sched.model.states import Reason
from broker_sched.tasks.context import CurrentJob, Stretch, current_job
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.signature import Arguments

_LONGEST_PAUSE = 30


class Runner:
    """Stands in for a durable function, as an ordinary task that may return an `Outcome`."""

    def __init__(
        self,
        task: TaskDefinition,
        client: Callable[[], Client],
        tasks: Mapping[str, TaskDefinition],
    ) -> None:
        self._task = task
        self._client = client
        self._tasks = tasks

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        job, client = current_job(), self._client()
        try:
            grant = client._run(_claim(job))
        except (BrokerUnavailable, ServerUnavailable, RequestFailed) as error:
            return _try_later(job, error)
        if ending := _ending_at_once(job, grant):
            return ending
        playback = self._playback(job, grant)
        return run_stretch(
            self._task, playback, _Saver(client, job, playback), (list(args), kwargs)
        )

    async def call_async(self, /, *args: Any, **kwargs: Any) -> Any:
        job, client = current_job(), self._client()
        try:
            grant = await client._run_async(_claim(job))
        except (BrokerUnavailable, ServerUnavailable, RequestFailed) as error:
            return _try_later(job, error)
        if ending := _ending_at_once(job, grant):
            return ending
        playback, arguments = self._playback(job, grant), (list(args), kwargs)
        return await run_stretch_async(
            self._task, playback, _Saver(client, job, playback), arguments
        )

    def _playback(self, job: CurrentJob, grant: Grant) -> Playback:
        client, stretch = self._client(), _stretch_of(job)
        stretch.note_claimed()
        children = ChildBuilder(client, self._tasks)
        policy = policy_of(self._task, stretch.max_retries)
        return Playback(grant, stretch, policy, children, client._settings.max_result_size)


def policy_of(task: TaskDefinition, max_retries: int | None) -> Retry:
    """The retry policy of the steps that have none of their own."""
    if max_retries is None:
        return task.retry
    return dataclasses.replace(task.retry, max_retries=max_retries)


def run_stretch(
    task: TaskDefinition, playback: Playback, saver: Saver, arguments: Arguments
) -> Any:
    """Returns the function's result, or the `Outcome` with which the stretch has ended."""
    assert task.function is not None
    args, kwargs = _latest(task, playback, arguments)
    steps, value = Steps(playback, saver, _dumper(task)), None
    try:
        with _catching_the_end(playback):
            value = task.function(steps, *args, **kwargs)
    finally:
        steps._until_idle()  # Or a step on another thread would run again.
    return _ending(playback) or value


async def run_stretch_async(
    task: TaskDefinition, playback: Playback, saver: Saver, arguments: Arguments
) -> Any:
    args, kwargs = _latest(task, playback, arguments)
    steps = AsyncSteps(playback, saver, _dumper(task))

    async def run() -> tuple[Any, BaseException | None]:
        assert task.function is not None
        value = error = None
        try:
            with _catching_the_end(playback):
                value = await task.function(steps, *args, **kwargs)
                if playback.ending is None:
                    steps._refuse_if_not_awaited()
        except BaseException as raised:  # The loop would die of some.
            error = raised
        if not playback.is_abandoned:
            await steps._until_idle()
        return value, error

    # In a task of its own, so that the worker's cancel is told from one of the function's.
    running = asyncio.create_task(run())
    try:
        value, error = await asyncio.shield(running)
    except asyncio.CancelledError:
        playback.abandon()
        running.cancel()
        await asyncio.wait([running])
        raise
    if error is not None:
        raise error
    return _ending(playback) or value


@contextlib.contextmanager
def _catching_the_end(playback: Playback) -> Iterator[None]:
    """What a function raises on its way out of a wait or a cancel is no failure."""
    current_job()._is_cancelled = playback.tell_of_cancel
    try:
        yield
    except BaseException as error:
        group = error if isinstance(error, BaseExceptionGroup) else BaseExceptionGroup("", [error])
        is_cancel = group.split((Cancelled, Leave))[1] is None
        playback.saw_cancel |= is_cancel and playback.ending is None
        if isinstance(error, asyncio.CancelledError) or not (playback.ending or is_cancel):
            raise
    finally:
        playback.close()


def _ending(playback: Playback) -> Outcome | None:
    if playback.ending is not None:
        # Steps that ran beside the wait may have added entries since.
        return playback.suspension() if playback.ending.suspension else playback.ending
    return _cancelled() if playback.ends_as_cancelled else None


def _latest(task: TaskDefinition, playback: Playback, arguments: Arguments) -> Arguments:
    if playback.arguments is None:
        return arguments
    given = codec.decode(playback.arguments.value)
    try:
        return task.signature.load(given["args"], given["kwargs"])
    except InvalidJob as refusal:
        raise Misuse(f"start_over: {refusal}") from None


def _dumper(task: TaskDefinition) -> Callable[[Any, Any], bytes]:
    def dump(args: Any, kwargs: Any) -> bytes:
        args, kwargs = task.signature.dump(args, kwargs)
        return codec.encode({"args": args, "kwargs": kwargs})

    return dump


def _stretch_of(job: CurrentJob) -> Stretch:
    assert job._stretch is not None
    return job._stretch


def _claim(job: CurrentJob) -> Work[Grant]:
    stretch = _stretch_of(job)
    claim = Claim(
        id=job.id,
        stretch=stretch.id,
        generation=stretch.generation,
        attempt=job.attempt,
        restarts=stretch.restarts,
    )
    return lambda session: claimer_of(session).claim(claim)


def _ending_at_once(job: CurrentJob, grant: Grant) -> Outcome | None:
    if grant.answer is Answer.STALE:
        return Outcome(is_stale=True)
    is_cancelled = grant.is_cancelled or _stretch_of(job).hears_cancel()
    if grant.answer is Answer.CANCELLED or (is_cancelled and not grant.length):
        return _cancelled()
    if not grant.length and (_stretch_of(job).expires_at or math.inf) <= time.time():
        return EXPIRED
    return TOO_LONG if grant.first + len(grant.entries) < grant.length else None


def _cancelled() -> Outcome:
    """Not the constant `CANCELLED`, which stands for a job that never started."""
    return failure(Reason.CANCELLED, "it was cancelled")


def _try_later(job: CurrentJob, error: Exception) -> Outcome:
    """An outage is not the function's fault, so it spends no retry."""
    pause = min(2 ** min(_stretch_of(job).spared, 10), _LONGEST_PAUSE)
    cause = describe(error)
    cause.traceback = None
    return Outcome(reason=Reason.EXCEPTION, error=cause, retry_after=pause, spends_retry=False)


class _Saver:
    """An entry is safe once the broker has confirmed it, so no step waits for the database."""

    def __init__(self, client: Client, job: CurrentJob, playback: Playback) -> None:
        self._writer = writer_of(client)
        self._job = job
        self._playback = playback

    def save(self, entries: Sequence[Entry]) -> None:
        with self._ending_on_failure(entries):
            self._writer.write(self._encode(entries))

    async def save_async(self, entries: Sequence[Entry]) -> None:
        with self._ending_on_failure(entries):
            await self._writer.write_async(self._encode(entries))

    def _encode(self, entries: Sequence[Entry]) -> Checkpoints:
        job_id, stretch = self._job.id, self._playback.stretch.id
        return Checkpoints(
            encoded=[codec.encode(Checkpoint(job_id, stretch, entry)) for entry in entries],
            can_wait=entries[0].finished_at is not None,
        )

    @contextlib.contextmanager
    def _ending_on_failure(self, entries: Sequence[Entry]) -> Iterator[None]:
        try:
            yield
        except TooLargeForBroker:
            cause = f"the record of step {entries[0].name!r} is too large for the broker"
            self._playback.leave(failure(Reason.TOO_LARGE, cause))
        except (BrokerUnavailable, SubmitUnconfirmed) as error:
            self._playback.leave(_try_later(self._job, error))
        except Exception as error:  # The function must not go on without its entry.
            self._playback.leave(Outcome(reason=Reason.EXCEPTION, error=describe(error)))
