"""Runs a job through Celery's tracer, on a thread or in a child process.

The tracer calls the task, stores its result, sends its signals and carries its canvas on. This
module adds what Celery's worker does around that, and then says how the job has ended.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import msgspec
from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.exceptions import Reject, WorkerLostError
from kombu.exceptions import DecodeError

from broker_sched import GiveUp, RetryLater, Skip, current_job
from broker_sched_celery import limits, threads
from broker_sched_celery.arguments import is_too_deep
from broker_sched_celery.envelope import CELERY_ID, Envelope
from broker_sched_celery.node import Node
from broker_sched_celery.requests import embed_of, request_for

_LARGEST_RECORDED_RESULT = 16 * 1024


def task_function(node: Node) -> Callable[..., Any]:
    """The function of every adopted task. The job says which task it is."""

    def run_celery_task(*args: Any, **kwargs: Any) -> Any:
        job = current_job()
        node.build_tracers()  # `run_job` starts no worker.
        envelope = Envelope.of(job, node.app)
        attempt = _Attempt(node, envelope.message(node.app, args, kwargs))
        threads.in_task.is_set = True
        try:
            result, text = attempt.run(envelope.time_limits)
        finally:
            threads.in_task.is_set = False
        return _for_the_record(result, text) if CELERY_ID in job.meta else result

    return run_celery_task


class _Attempt:
    def __init__(self, node: Node, message: Any) -> None:
        self._node = node
        self._must_requeue = False
        try:
            self._request = request_for(node.app, message, node.hostname, self._on_reject)
        except Exception as error:
            if not isinstance(error, DecodeError):
                signals.task_rejected.send(sender=node, message=message, exc=error)
            raise GiveUp(f"Celery cannot read the message: {error}") from None

    def run(self, time_limits: limits.TimeLimits) -> tuple[Any, str]:
        """Returns the result and its repr, or raises what ends the job."""
        request = self._request
        if request.revoked():
            raise Skip("it has expired" if request.maybe_expire() else "it was revoked")
        signals.task_received.send(sender=self._node, request=request)
        request.on_accepted(os.getpid(), time.monotonic())
        context = request.request_dict
        context.update(embed_of(request), is_eager=False)
        try:
            with limits.enforced(time_limits, request):
                result, failure, runtime, text = request.task.__trace__(
                    request.id, request.args, request.kwargs, context
                )
        except limits.HardTimeLimit:
            raise  # The worker tells Celery, as it does when it has to kill the process.
        except BaseException as error:
            # Such as `sys.exit()`, which would have ended one of Celery's processes.
            lost = WorkerLostError(f"the task raised {type(error).__name__}")
            request.on_failure(exception_info(error if isinstance(error, Reject) else lost))
            self._requeue_if_asked()
            raise
        request.on_success((1, result, runtime) if failure else (0, text, runtime))
        self._requeue_if_asked()
        if failure is None:
            return result, text
        if failure.state == states.RETRY:
            raise Skip(f"Celery has sent a retry as a new job: {failure.retval}")
        if failure.state == states.IGNORED:
            raise Skip(str(failure.retval) or "the task raised Ignore")
        raise failure.retval

    def _on_reject(self, logger: object, errors: object, requeue: bool) -> None:
        self._must_requeue = requeue

    def _requeue_if_asked(self) -> None:
        if self._must_requeue:
            raise RetryLater(0, "the task asked for its message again", spend_retry=False)


def exception_info(error: BaseException) -> Any:
    """An exception in the form in which Celery's pool reports one."""
    try:
        raise error
    except BaseException:
        return ExceptionInfo()


def _for_the_record(result: Any, text: str) -> Any:
    """Celery's backend has the result itself, so the record must not fail for its size or type."""
    if result is None:
        return None
    with contextlib.suppress(Exception):
        encoded = msgspec.json.encode(result)
        if len(encoded) <= _LARGEST_RECORDED_RESULT:
            data = msgspec.json.decode(encoded)
            if not is_too_deep(data, encoded):
                return data
    return text.encode(errors="backslashreplace").decode()
