"""One attempt at one job, as an executor gets it. Nothing here may run on a connection's loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import Job
from broker_sched.model.masking import masked
from broker_sched.model.outcome import Error, Outcome, describe, failure
from broker_sched.model.retry import GiveUp, RetryLater
from broker_sched.model.states import Reason
from broker_sched.protocol.headers import TRACEPARENT, as_text, traceparent_in
from broker_sched.tasks.context import CURRENT, CurrentJob
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.signature import Arguments
from broker_sched.tasks.values import InvalidValue, read_back

_NO_RESULT = Outcome(msgspec.Raw(b"null"))


class Execution:
    """One attempt at a job, as an executor's `run` and the wrapping hooks get it."""

    # Most executions keep these defaults, and this is the hot path.
    error: Error | None = None
    """Why the attempt failed, masked as in a status. It is set as `wrap_attempt` exits."""
    _headers: dict[str, str] | None = None
    _wrappers: "Sequence[Wrapper]" = ()
    """The plugins' `wrap_execution` functions, outermost first."""
    _entered: Sequence[contextlib.AbstractContextManager[object]] = ()
    """The open context managers from `wrap_attempt`, outermost first."""
    _deadline: asyncio.Timeout | None = None
    _refusal: InvalidJob | None = None
    """What `arguments` raised, to tell it from an `InvalidJob` that the task itself raises."""
    _on_untimed: Callable[[bool], None] | None = None
    """Called with True as an `untimed` block begins, and with False as it ends."""

    def __init__(
        self,
        task: TaskDefinition,
        job: Job,
        current: CurrentJob,
        max_result_size: int,
        message_headers: Mapping[Any, Any] | None = None,
    ) -> None:
        self.job = current
        """The same as `current_job()`."""
        self._task = task
        self._job = job
        self._max_result_size = max_result_size
        self._message_headers = message_headers

    @property
    def headers(self) -> dict[str, str]:
        """A copy of the message's headers, as text.

        What `wrap_attempt` sets here is seen by `wrap_execution`, also in a child process. A
        `traceparent` is recorded with the attempt, and later attempts join it if the message had
        none.
        """
        if self._headers is None:
            self._headers = headers_as_text(self._message_headers or {})
        return self._headers

    @property
    def function(self) -> Callable[..., Any] | None:
        return self._task.function

    @property
    def options(self) -> Mapping[str, Any]:
        """The task's `executor_options`."""
        return self._task.executor_options

    def arguments(self) -> Arguments:
        """The job's `args` and `kwargs`, converted to the function's hints."""
        try:
            return self._task.signature.load(self._job.args, self._job.kwargs)
        except InvalidJob as refusal:
            self._refusal = refusal
            raise

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """Stops the job's timeout while the executor gets ready, for example starts a process."""
        loop, when = asyncio.get_running_loop(), self._deadline and self._deadline.when()
        with contextlib.ExitStack() as stack:
            if self._on_untimed is not None:
                self._on_untimed(True)
                stack.callback(self._on_untimed, False)
            if (deadline := self._deadline) is not None and when is not None:
                left = when - loop.time()
                deadline.reschedule(None)
                stack.callback(lambda: deadline.reschedule(loop.time() + left))
            yield


Wrapper = Callable[[Execution], contextlib.AbstractContextManager[object] | None]


def headers_as_text(headers: Mapping[Any, Any]) -> dict[str, str]:
    """Returns the AMQP headers that are text or numbers, in the one form that plugins get.

    A `traceparent` is brought into its standard spelling, or left out if it is invalid.
    """
    text = {
        name: as_text(value)
        for name, value in headers.items()
        if isinstance(name, str) and isinstance(value, str | bytes | int | float)
    }
    text.pop(TRACEPARENT, None)
    if traceparent := traceparent_in(headers):
        text[TRACEPARENT] = traceparent
    return text


def enter_attempt(execution: Execution, wrappers: Sequence[Wrapper]) -> Outcome | None:
    """Enters the `wrap_attempt` context managers, and returns a failure if one raises."""
    entered: list[contextlib.AbstractContextManager[object]] = []
    execution._entered = entered
    try:
        for wrapper in wrappers:
            if (manager := wrapper(execution)) is not None:
                manager.__enter__()
                entered.append(manager)
    except BaseException as error:
        return _raised(execution, error)
    return None


def exit_attempt(execution: Execution, outcome: Outcome, *, is_cancelled: bool) -> Outcome:
    """Exits what `enter_attempt` entered. If one raises, its failure replaces the outcome."""
    for manager in reversed(execution._entered):
        execution.error = masked(outcome.error) if outcome.error and not is_cancelled else None
        try:
            manager.__exit__(None, None, None)
        except BaseException as error:
            outcome = _raised(execution, error)
    execution._entered = ()  # They refer to the execution, which would need the cycle collector.
    return outcome


def run_plain(execution: Execution) -> Outcome:
    """Calls a `def`. The caller provides a context of its own for the job."""
    CURRENT.set(execution.job)
    try:
        if not execution._wrappers:
            return _returned(execution, _call(execution))
        value = None  # A wrapper may swallow the exception.
        with contextlib.ExitStack() as stack:
            _wrap(stack, execution)
            value = _call(execution)
        return _returned(execution, value)
    except BaseException as error:
        return _raised(execution, error)


async def run_async(
    execution: Execution, run: Callable[[Execution], Any], timeout: float | None
) -> Outcome:
    """Awaits an executor's `run`, and cancels it when the timeout is up."""
    CURRENT.set(execution.job)
    try:
        if timeout is None and not execution._wrappers:
            return _returned(execution, await run(execution))
        value = None
        with contextlib.ExitStack() as stack:
            _wrap(stack, execution)
            async with asyncio.timeout(timeout) as execution._deadline:
                value = await run(execution)
        return _returned(execution, value)
    except BaseException as error:
        if execution._deadline is not None and execution._deadline.expired():
            return failure(Reason.TIMEOUT, f"the job did not finish within {timeout:g} s")
        return _raised(execution, error)


async def await_function(execution: Execution) -> Any:
    return await _call(execution)


def _call(execution: Execution) -> Any:
    args, kwargs = execution.arguments()
    return execution._task.function(*args, **kwargs)  # type: ignore[misc]


def _wrap(stack: contextlib.ExitStack, execution: Execution) -> None:
    for wrapper in execution._wrappers:
        if (manager := wrapper(execution)) is not None:
            stack.enter_context(manager)


def _returned(execution: Execution, value: Any) -> Outcome:
    if type(value) is Outcome:  # A child process has checked and encoded its result already.
        return value
    try:
        result = execution._task.signature.result.dump(value)
        codec.check_limits(result, "result", execution._max_result_size)
        if value is not None and type(value) is not str:
            read_back(result)  # pydantic writes some numbers that nobody could read.
    except InvalidJob as error:
        return failure(Reason.INVALID_RESULT, str(error))
    except InvalidValue as invalid:
        return failure(Reason.INVALID_RESULT, f"the result does not fit: {invalid}")
    return _NO_RESULT if value is None else Outcome(msgspec.Raw(result))


def _raised(execution: Execution, error: BaseException) -> Outcome:
    if error is execution._refusal:  # Not one that the task got from a submit of its own.
        return failure(Reason.INVALID_ARGUMENTS, str(error))
    _hide_our_frames(error)
    is_final = False
    # Whatever an exception's class overrides, its job needs an outcome and its slot must free.
    with contextlib.suppress(Exception):
        if isinstance(error, RetryLater):
            after = RetryLater(error.after).after
            return Outcome(reason=Reason.EXCEPTION, error=describe(error), retry_after=after)
        is_final = isinstance(error, (GiveUp, execution._task.retry.give_up_on))
    return Outcome(
        reason=Reason.NOT_RETRYABLE if is_final else Reason.EXCEPTION, error=describe(error)
    )


def _hide_our_frames(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    BaseException.with_traceback(error, trace)
