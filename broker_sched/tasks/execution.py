"""One attempt at one job, as an executor gets it. Nothing here may run on a connection's loop."""

import asyncio
import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import msgspec

from broker_sched.model import codec
from broker_sched.model.errors import ConfigError, InvalidJob
from broker_sched.model.job import Job
from broker_sched.model.masking import masked
from broker_sched.model.outcome import Error, Outcome, failure
from broker_sched.model.states import Reason
from broker_sched.protocol.headers import TRACEPARENT, as_text, traceparent_in
from broker_sched.tasks.context import CURRENT, CurrentJob
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.failures import outcome_of
from broker_sched.tasks.signature import Arguments, SurplusArguments
from broker_sched.tasks.values import InvalidValue, is_record, read_back

_NO_RESULT = Outcome(msgspec.Raw(b"null"))
_NO_WRAPPER = contextlib.nullcontext()
_FINAL_TYPES = frozenset({type(None), bool, int, float, str, list, dict, Outcome})
"""Results that need no look at whether they are still to be awaited or iterated."""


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
    _cancel: Callable[[], None] | None = None
    _run_coroutine: Callable[[Coroutine[Any, Any, Any]], Any] = staticmethod(asyncio.run)
    """Blocks until a coroutine has ended that a plain function has returned."""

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

    def cancel(self) -> None:
        """Cancels this attempt's job, with no server. Any thread of the worker may call it."""
        if self._cancel is None:
            raise ConfigError("execution.cancel() works on what a worker gives to wrap_attempt")
        self._cancel()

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

    def _outcome_of_value(self, value: Any) -> Outcome:
        try:
            result = self._task.signature.result.dump(value)
            codec.check_limits(result, "result", self._max_result_size)
            if value is not None and type(value) is not str:
                read_back(result)  # pydantic writes some numbers that nobody could read.
        except InvalidJob as error:
            return failure(Reason.INVALID_RESULT, str(error))
        except InvalidValue as invalid:
            return failure(Reason.INVALID_RESULT, f"the result does not fit: {invalid}")
        return _NO_RESULT if value is None else Outcome(msgspec.Raw(result))

    def _outcome_of_refusal(self) -> Outcome:
        outcome = failure(Reason.INVALID_ARGUMENTS, str(self._refusal))
        outcome.needs_newer_worker = isinstance(self._refusal, SurplusArguments)
        return outcome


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
                as_plain_manager(manager, "wrap_attempt").__enter__()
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


def as_plain_manager(manager: Any, hook: str) -> contextlib.AbstractContextManager[object]:
    if not isinstance(manager, contextlib.AbstractContextManager):
        raise ConfigError(
            f"a plugin's {hook} returned {type(manager).__name__}, but must return None or a plain "
            "context manager, even around an `async def`: use @contextlib.contextmanager"
        )
    return manager


def run_plain(execution: Execution) -> Outcome:
    """Calls a `def`. The caller provides a context of its own for the job."""
    CURRENT.set(execution.job)
    try:
        if not execution._wrappers:
            return _returned(execution, _call_to_the_end(execution))
        value = None  # A wrapper may swallow the exception.
        with _Wrappers(execution):
            value = _call_to_the_end(execution)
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
        with _Wrappers(execution):
            async with asyncio.timeout(timeout) as execution._deadline:
                value = await run(execution)
        return _returned(execution, value)
    except BaseException as error:
        if execution._deadline is not None and execution._deadline.expired():
            return failure(Reason.TIMEOUT, f"the job did not finish within {timeout:g} s")
        return _raised(execution, error)


async def await_function(execution: Execution) -> Any:
    args, kwargs = execution.arguments()
    value = execution._task.call(*args, **kwargs)
    if inspect.iscoroutine(value):
        value = await value
    return value if type(value) in _FINAL_TYPES else await to_the_end(value)


def _call_to_the_end(execution: Execution) -> Any:
    """Calls a `def`, and runs what code of the task its return value still holds."""
    args, kwargs = execution.arguments()
    value = execution._task.call(*args, **kwargs)
    if type(value) in _FINAL_TYPES:
        return value
    if inspect.isawaitable(value) or inspect.isasyncgen(value):
        return execution._run_coroutine(to_the_end(value))
    return drained(value)


async def to_the_end(value: Any) -> Any:
    """Awaits a return value, and lists what it yields."""
    while inspect.isawaitable(value):
        value = await value
    if inspect.isasyncgen(value):
        return [item async for item in value]
    return drained(value)


def drained(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) and not is_record(value) else value


class _Wrappers:
    """The plugins' `wrap_execution` context managers, as one."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution

    def __enter__(self) -> None:
        wrappers = self._execution._wrappers
        if len(wrappers) == 1:  # A stack would take longer than a short job.
            self._entered = self._manager_of(wrappers[0])
            self._entered.__enter__()
            return
        with contextlib.ExitStack() as stack:
            for wrapper in wrappers:
                stack.enter_context(self._manager_of(wrapper))
            self._entered = stack.pop_all()

    def _manager_of(self, wrapper: Wrapper) -> contextlib.AbstractContextManager[object]:
        manager = wrapper(self._execution)
        return _NO_WRAPPER if manager is None else as_plain_manager(manager, "wrap_execution")

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool | None:
        try:
            return self._entered.__exit__(kind, error, trace)
        except AttributeError:
            # contextlib assigns to an exception that it passes on, which a frozen one refuses.
            if error is not None and inspect.isfunction(type(error).__setattr__):
                return False
            raise


def _returned(execution: Execution, value: Any) -> Outcome:
    if type(value) is Outcome:  # A child process has checked and encoded its result already.
        return value
    if execution.job._is_in_fork:
        _end_fork(SystemExit())
    return execution._outcome_of_value(value)


def _raised(execution: Execution, error: BaseException) -> Outcome:
    if execution.job._is_in_fork:
        _end_fork(error)
    if error is execution._refusal:  # Not one that the task got from a submit of its own.
        return execution._outcome_of_refusal()
    _hide_our_frames(error)
    return outcome_of(error, execution._task.retry)


def _hide_our_frames(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    BaseException.with_traceback(error, trace)


def _end_fork(error: BaseException) -> NoReturn:
    """Exits the child of a task's `os.fork`, which must not go on as a second worker."""
    code = error.code if isinstance(error, SystemExit) else error
    with contextlib.suppress(Exception):
        if not isinstance(code, int | None):
            traceback.print_exception(error)
        sys.stdout.flush()
    os._exit(code or 0 if isinstance(code, int | None) else 1)


def _note_fork() -> None:
    if (job := CURRENT.get(None)) is not None:
        job._is_in_fork = True


os.register_at_fork(after_in_child=_note_fork)
