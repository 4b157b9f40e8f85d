"""What a durable function gets as its first argument."""

import asyncio
import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NoReturn, Protocol, TypeVar, overload

from broker_sched.durable.children import WithParams
from broker_sched.durable.playback import (
    IN_STEP,
    Call,
    Hold,
    Interrupted,
    Linger,
    Misuse,
    Operation,
    Playback,
    Save,
    Stall,
)
from broker_sched.model.journal import Cancelled, Entry, EntryKind
from broker_sched.model.retry import Retry
from broker_sched.model.times import LONGEST_WAIT, to_seconds
from broker_sched.tasks import callables
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.execution import drained, to_the_end
from broker_sched.tasks.signature import result_adapter_of

R = TypeVar("R")
Duration = float | timedelta | str

_QUIET_ITERATIONS = 20
"""A task that is about to begin a step does so within this many iterations of its loop."""
_QUIET_SECONDS = 0.05
"""The same for a thread."""


class Saver(Protocol):
    """Makes entries safe. If it cannot, it ends the stretch."""

    def save(self, entries: Sequence[Entry]) -> None: ...

    async def save_async(self, entries: Sequence[Entry]) -> None: ...


class _Steps:
    def __init__(
        self, playback: Playback, saver: Saver, dump_arguments: Callable[[Any, Any], bytes]
    ) -> None:
        self._playback = playback
        self._saver = saver
        self._dump_arguments = dump_arguments

    def _step(
        self, name: str, function: Any, args: Any, kwargs: Any, retry: Retry | None
    ) -> Operation:
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise Misuse(
                "run takes a name, a function and then its arguments, as in "
                f'run("charge", charge, 17), but the function is of type {type(function).__name__}'
            )
        if not isinstance(retry, Retry | None):
            raise Misuse(f"step {name!r}: retry is like Retry(max_retries=3), not {retry!r}")
        if isinstance(task := getattr(function, "_definition", None), TaskDefinition):
            if task.is_durable or task.function is None:
                raise Misuse(f"task {task.name!r} cannot run as a step: use call and its prepare")
            function, retry = task.function, retry or task.retry
        call = functools.partial(function, *args, **kwargs)
        return self._playback.step(name, call, result_adapter_of(function), retry)

    def _sleep(self, name: str, duration: Duration | datetime) -> Operation:
        return self._playback.wait(EntryKind.SLEEP, name, functools.partial(_end_of, duration))

    def _wait_for(self, name: str, timeout: Duration | datetime | None) -> Operation:
        return self._playback.wait(
            EntryKind.SIGNAL, name, lambda now: None if timeout is None else _end_of(timeout, now)
        )

    def _call(self, name: str, child: Any, params: Mapping[str, Any] | None) -> Operation:
        children = [child if params is None else WithParams(child, params)]
        return (yield from self._playback.gather(name, children, return_exceptions=False))[0]

    def _start_over(self, args: Any, kwargs: Any) -> Operation:
        return self._playback.start_over(lambda: self._dump_arguments(args, kwargs))


class Steps(_Steps):
    """The steps and waits of a durable `def`. Each is matched with the journal by its name."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._lock = threading.Condition(threading.Lock())
        self._threads = {threading.get_ident()}
        self._earlier_threads = set(threading.enumerate())
        self._calls = 0
        """How many steps' functions are running."""

    def run(
        self,
        name: str,
        function: Callable[..., R],
        /,
        *args: Any,
        retry: Retry | None = None,
        **kwargs: Any,
    ) -> R:
        """Calls the function here, unless it has ended before. Raises `StepFailed`."""
        result: R = self._drive(self._step(name, function, args, kwargs, retry))
        return result

    def sleep(self, name: str, duration: Duration | datetime) -> None:
        """Waits for a time, or until a date."""
        self._drive(self._sleep(name, duration))

    def wait_for(self, name: str, *, timeout: Duration | datetime | None = None) -> Any:
        """Takes the next signal of this name, and returns its payload. Raises `SignalTimeout`."""
        return self._drive(self._wait_for(name, timeout))

    def call(self, name: str, child: Any, *, params: Mapping[str, Any] | None = None) -> Any:
        """Returns the result of a job from `prepare` or of a workflow. Raises `StepFailed`."""
        return self._drive(self._call(name, child, params))

    def gather(
        self, name: str, children: Iterable[Any], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Like `call` for many. It waits for all, and then raises the first failure in order."""
        operation = self._playback.gather(name, list(children), return_exceptions=return_exceptions)
        results: list[Any] = self._drive(operation)
        return results

    def start_over(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Runs the function anew, with these arguments and an empty journal. Signals stay."""
        self._drive(self._start_over(args, kwargs))
        raise AssertionError("the stretch has not ended")

    def _drive(self, operation: Operation) -> Any:
        """Threads may run steps side by side, so the lock is free only during a step's function."""
        with self._lock, contextlib.closing(operation):
            self._threads.add(threading.get_ident())
            go_on: Callable[[Any], Any] = operation.send
            answer = None
            while True:
                try:
                    effect = go_on(answer)
                except StopIteration as end:
                    return end.value
                go_on, answer = operation.send, None
                if isinstance(effect, Save):
                    self._saver.save(effect.entries)
                elif isinstance(effect, Call):
                    try:
                        with self._unlocked():
                            answer = _call_here(effect)
                    except Exception as error:
                        go_on, answer = operation.throw, error
                elif isinstance(effect, Linger) and self._may_have_branches():
                    while self._lock.wait(_QUIET_SECONDS) or self._calls:
                        pass

    def _may_have_branches(self) -> bool:
        """A thread that has just been started may be on the way to its first step."""
        return len(self._threads) > 1 or not self._earlier_threads.issuperset(threading.enumerate())

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._calls += 1
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()
            self._calls -= 1
            self._lock.notify_all()

    def _until_idle(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self._calls)


class AsyncSteps(_Steps):
    """`Steps` for an `async def`. A step that is a plain `def` gets a thread."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._busy: set[object] = set()
        """The operations that are not waiting."""
        self._is_idle = asyncio.Event()
        self._begun = 0
        self._held: list[tuple[float, asyncio.Future[None]]] = []
        """The failures of a playback that are not raised yet, each with when it happened."""
        self._raising: asyncio.Future[None] | None = None
        self._unstarted: dict[Operation, tuple[str, Coroutine[Any, Any, Any]]] = {}

    @overload
    def run(
        self,
        name: str,
        function: Callable[..., Awaitable[R]],
        /,
        *args: Any,
        retry: Retry | None = None,
        **kwargs: Any,
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def run(
        self,
        name: str,
        function: Callable[..., R],
        /,
        *args: Any,
        retry: Retry | None = None,
        **kwargs: Any,
    ) -> Coroutine[Any, Any, R]: ...
    def run(
        self, name: str, function: Any, /, *args: Any, retry: Retry | None = None, **kwargs: Any
    ) -> Any:
        return self._begin(name, self._step(name, function, args, kwargs, retry))

    def sleep(self, name: str, duration: Duration | datetime) -> Coroutine[Any, Any, None]:
        return self._begin(name, self._sleep(name, duration))

    def wait_for(
        self, name: str, *, timeout: Duration | datetime | None = None
    ) -> Coroutine[Any, Any, Any]:
        return self._begin(name, self._wait_for(name, timeout))

    def call(
        self, name: str, child: Any, *, params: Mapping[str, Any] | None = None
    ) -> Coroutine[Any, Any, Any]:
        return self._begin(name, self._call(name, child, params))

    def gather(
        self, name: str, children: Iterable[Any], *, return_exceptions: bool = False
    ) -> Coroutine[Any, Any, list[Any]]:
        operation = self._playback.gather(name, list(children), return_exceptions=return_exceptions)
        return self._begin(name, operation)

    def start_over(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, NoReturn]:
        return self._begin("start_over", self._start_over(args, kwargs))

    def _begin(self, name: str, operation: Operation) -> Coroutine[Any, Any, Any]:
        coroutine = self._drive(operation)
        self._unstarted[operation] = name, coroutine
        return coroutine

    def _refuse_if_not_awaited(self) -> None:
        forgotten = [
            (name, coroutine)
            for name, coroutine in self._unstarted.values()
            if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED
        ]
        for _, coroutine in forgotten:
            coroutine.close()
        if forgotten:
            raise Misuse(f"the function has returned, but never awaited {forgotten[0][0]!r}")

    async def _drive(self, operation: Operation) -> Any:
        self._begun += 1
        del self._unstarted[operation]
        with contextlib.closing(operation), self._being_busy(operation):
            go_on: Callable[[Any], Any] = operation.send
            answer = effect = None
            while True:
                try:
                    effect = go_on(answer)
                except StopIteration as end:
                    return end.value
                except Cancelled:
                    if effect is None:  # It comes from the journal.
                        await self._hold(Hold(math.inf))
                    raise
                go_on, answer = operation.send, None
                if isinstance(effect, Save):
                    try:
                        await asyncio.shield(self._start_saving(effect.entries))
                    except asyncio.CancelledError:
                        self._record_interruption(operation)
                        raise
                elif isinstance(effect, Call):
                    try:
                        while self._raising is not None:  # A failure may be about to cancel it.
                            await asyncio.shield(self._raising)
                        answer = await _call_on_loop(effect)
                    except asyncio.CancelledError:
                        self._record_interruption(operation)
                        raise
                    except Exception as error:
                        go_on, answer = operation.throw, error
                elif isinstance(effect, Hold):
                    await self._hold(effect)
                elif isinstance(effect, Stall):  # It is busy, or a wait beside it would end it.
                    await asyncio.sleep(effect.seconds)
                else:
                    self._note_idle(operation)
                    await self._until_quiet()

    async def _hold(self, hold: Hold) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._held.append((hold.failed_at, turn))
        self._raising = self._raising or asyncio.ensure_future(self._raise_held())
        try:
            await turn
        except asyncio.CancelledError:
            # Two steps of a task group may have failed at once, before either could be cancelled.
            if not hold.was_raised or self._playback.is_abandoned:
                raise

    async def _raise_held(self) -> None:
        """Lets the failures go, the earliest first, and gives each time to take effect."""
        await self._until_nothing_begins()
        while self._held:
            self._held.sort(key=lambda each: each[0])
            if not (turn := self._held.pop(0)[1]).cancelled():
                turn.set_result(None)
                await self._until_nothing_begins()
        self._raising = None

    async def _until_nothing_begins(self) -> None:
        begun = None
        while begun != self._begun:
            begun = self._begun
            for _ in range(_QUIET_ITERATIONS):
                await asyncio.sleep(0)

    def _record_interruption(self, operation: Operation) -> None:
        """Or a playback would run the step, and take another way than the function has now."""
        # After the stretch's ending, that is what has cancelled the task, and not the function.
        if not self._playback.is_abandoned and self._playback.ending is None:
            with contextlib.suppress(Interrupted):
                if isinstance(effect := operation.throw(Interrupted()), Save):
                    self._start_saving(effect.entries)

    def _start_saving(self, entries: Sequence[Entry]) -> asyncio.Future[None]:
        """The entries have their positions, so a cancel of the caller's task must leave no gap."""
        saving = asyncio.ensure_future(self._saver.save_async(entries))
        self._busy.add(saving)
        saving.add_done_callback(self._note_idle)
        # If it fails, it has ended the stretch. Nobody may be left to await it.
        saving.add_done_callback(lambda done: done.cancelled() or done.exception())
        return saving

    @contextlib.contextmanager
    def _being_busy(self, operation: Operation) -> Iterator[None]:
        self._busy.add(operation)
        try:
            yield
        finally:
            self._note_idle(operation)

    def _note_idle(self, operation: object) -> None:
        self._busy.discard(operation)
        if not self._busy:
            self._is_idle.set()

    async def _until_idle(self) -> None:
        while self._busy:
            self._is_idle.clear()
            await self._is_idle.wait()

    async def _until_quiet(self) -> None:
        """Returns once every task of the function has come to a wait, or to its end."""
        begun = None
        while self._busy or begun != self._begun:
            await self._until_idle()
            begun = self._begun
            await self._until_nothing_begins()


def _call_here(call: Call) -> Any:
    token = IN_STEP.set(call.name)
    try:
        value = call.function()
        is_async = inspect.iscoroutine(value) or inspect.isasyncgen(value)
        return asyncio.run(to_the_end(value)) if is_async else drained(value)
    finally:
        IN_STEP.reset(token)


async def _call_on_loop(call: Call) -> Any:
    token = IN_STEP.set(call.name)
    try:
        if callables.is_async(call.function):
            return await to_the_end(call.function())
        return await to_the_end(await asyncio.to_thread(lambda: drained(call.function())))
    finally:
        IN_STEP.reset(token)


def _end_of(wait: Duration | datetime, now: float) -> float:
    if isinstance(wait, datetime):
        if wait.tzinfo is None:
            raise Misuse(f"{wait.isoformat()} has no time zone, so it is ambiguous")
        seconds = wait.timestamp() - now
    else:
        try:
            seconds = to_seconds(wait)
        except ValueError as error:
            raise Misuse(f"{error}, not {str(wait)[:40]!r}") from None
    if not isinstance(seconds, int | float) or not seconds <= LONGEST_WAIT:
        raise Misuse(
            f"a wait is seconds, a timedelta or a datetime, up to 100 years, not {repr(wait)[:60]}"
        )
    return now + max(float(seconds), 0)
