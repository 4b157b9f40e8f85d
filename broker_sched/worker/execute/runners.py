"""Takes jobs from the slots to their executors, away from the connection's loop."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import logging
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

import uvloop

from broker_sched import logs
from broker_sched.executors.process.pool import NOT_IMPORTABLE
from broker_sched.executors.thread import ThreadExecutor
from broker_sched.hooks import Execution, Executor, WorkerInfo
from broker_sched.hooks.loading import Plugins
from broker_sched.hooks.observers import Observers
from broker_sched.loops import LoopThread
from broker_sched.model.errors import ConfigError, nearest
from broker_sched.model.outcome import Outcome
from broker_sched.tasks.context import CANCEL_POLL_SECONDS, current_job
from broker_sched.tasks.definition import ASYNCIO, PROCESS, THREAD
from broker_sched.tasks.execution import run_async
from broker_sched.tasks.registry import Registry
from broker_sched.worker.delivery import Runner, Work
from broker_sched.worker.execute.instrumentation import Instrumentation
from broker_sched.worker.execute.slots import Slots

log = logging.getLogger(__name__)

_MOST_ISOLATED = 8
_CLEAN_UP_TIMEOUT = 5
_STOP_TIMEOUT = 30


class _Context(NamedTuple):
    """What every runner of a worker needs."""

    slots: Slots
    max_result_size: int
    instrumentation: Instrumentation | None
    """None if no plugin wraps or observes an attempt."""


class _ThreadRunner:
    """Runs plain functions. A thread that ends one job takes the next, if it is for this runner."""

    def __init__(self, executor: ThreadExecutor, task_loop: LoopThread, context: _Context) -> None:
        self._executor = executor
        self._run_coroutine = functools.partial(_run_on, task_loop.loop)
        self._slots, self._max_result_size, self._instrumentation = context

    def start(self, work: Work) -> None:
        self._executor.hand_over(functools.partial(self._run, work))

    def cancel(self, work: Work) -> None:
        """Does nothing, since nothing can stop a thread."""

    def _run(self, work: Work | None) -> None:
        while work is not None:
            work = self._slots.finish(work, work.cancelled_or_expired() or self._attempt(work))

    def _attempt(self, work: Work) -> Outcome:
        execution = work.execution(self._max_result_size)
        execution._run_coroutine = self._run_coroutine
        if self._instrumentation is None:
            return self._executor.run_here(execution)
        outcome = self._instrumentation.begin(work, execution, in_child=False)
        if outcome is None:
            outcome = self._executor.run_here(execution)
        return self._instrumentation.end(work, execution, outcome)


def _run_on(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Awaits what a job's plain function returned on the loop of the `async def` tasks."""

    async def keep_exception() -> tuple[Any, BaseException | None]:
        try:
            return await coroutine, None
        except BaseException as error:  # A future would change some, and the loop dies of others.
            return None, error

    job = current_job()
    future = asyncio.run_coroutine_threadsafe(keep_exception(), loop)
    while not concurrent.futures.wait([future], CANCEL_POLL_SECONDS).done:
        if job.cancelled and future.cancel():
            raise asyncio.CancelledError
    value, error = future.result()
    if error is not None:
        raise error
    return value


class _LoopRunner:
    """Runs each job as an asyncio task that awaits an executor's `run`."""

    def __init__(
        self,
        run: Callable[[Execution], Any],
        thread: LoopThread,
        context: _Context,
        *,
        in_child: bool,
    ) -> None:
        self.thread = thread
        self._in_child = in_child
        self._run_execution = run
        self._slots, self._max_result_size, self._instrumentation = context
        self._tasks: dict[Work, asyncio.Task[None]] = {}

    def start(self, work: Work) -> None:
        self.thread.loop.call_soon_threadsafe(self._spawn, work)

    def cancel(self, work: Work) -> None:
        self.thread.loop.call_soon_threadsafe(self._cancel, work)

    def _cancel(self, work: Work) -> None:
        # A task that is cancelled before its first step would never free its slot.
        # `_run` sees the cancel itself, and does not start that job.
        if work in self._tasks and work.has_begun:
            self._tasks[work].cancel()

    async def interrupt(self) -> None:
        await asyncio.sleep(0)  # A task that is cancelled before its first step leaves a warning.
        if tasks := list(self._tasks.values()):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _spawn(self, work: Work) -> None:
        self._tasks[work] = self.thread.loop.create_task(
            self._run(work), context=contextvars.Context()
        )

    async def _run(self, work: Work) -> None:
        if (outcome := work.cancelled_or_expired()) is None:
            execution = work.execution(self._max_result_size)
            if self._instrumentation is not None:
                outcome = self._instrumentation.begin(work, execution, in_child=self._in_child)
            if outcome is None:
                outcome = await run_async(execution, self._run_execution, work.timeout)
            if self._instrumentation is not None:
                outcome = self._instrumentation.end(work, execution, outcome)
        del self._tasks[work]
        if following := self._slots.finish(work, outcome):
            self._spawn(following)


class Runners:
    """The executors of one worker, and the app's start and stop hooks around them."""

    def __init__(
        self, registry: Registry, plugins: Plugins, worker: WorkerInfo, slots: Slots
    ) -> None:
        self._registry = registry
        self._worker = worker
        self._slots = slots
        self._plugins = plugins
        self.observers = Observers(self._plugins)
        registry.add_plugin_tasks(self._plugins.tasks())
        registry.check()
        self._executors = _choose_executors(registry, worker, self._plugins)
        self._isolated: Runner | None = None
        self._started: list[tuple[Executor, LoopThread]] = []
        self._hooks_ran = False
        self._isolation = asyncio.Semaphore(_MOST_ISOLATED)
        self._by_name: dict[str, Runner] = {}
        # Two loops, so that an `async def` that blocks cannot delay a child's timeout.
        self._task_loop = LoopThread("broker-sched-tasks", uvloop.new_event_loop)
        self._executor_loop = LoopThread("broker-sched-executors")

    async def start(self) -> None:
        await asyncio.to_thread(self._registry.run_start_hooks, self._task_loop.run)
        self._hooks_ran = True
        logs.enable_ours()  # A hook may have set up logging.
        logs.capture.attach()
        # After the app's hooks, which may set up what a plugin looks for, such as a tracer.
        await asyncio.to_thread(self._plugins.activate, "worker")
        instrumentation = Instrumentation(self._plugins, self.observers)
        context = _Context(
            slots=self._slots,
            max_result_size=self._worker._settings.max_result_size,
            instrumentation=instrumentation if instrumentation.is_needed else None,
        )
        await asyncio.to_thread(self.observers.tell, "on_worker_start", self._worker)
        for name, executor in self._executors.items():
            thread = self._task_loop if name == ASYNCIO else self._executor_loop
            try:
                await thread.call(executor.start(self._worker))
            except Exception as error:
                raise ConfigError(f"executor {name!r} did not start: {error}") from error
            self._started.append((executor, thread))
            self._by_name[name] = (
                _ThreadRunner(executor, self._task_loop, context)
                if type(executor) is ThreadExecutor
                else _LoopRunner(executor.run, thread, context, in_child=name == PROCESS)
            )
        if PROCESS in self._executors and self._worker._locator:
            self._isolated = _LoopRunner(
                self._run_isolated, self._executor_loop, context, in_child=True
            )

    def pick(self, executor: str, *, isolate: bool) -> Runner:
        """The runner for an executor. `isolate` moves a function into a child process."""
        if isolate and executor in (THREAD, ASYNCIO) and self._isolated:
            return self._isolated
        return self._by_name[executor]

    async def interrupt(self) -> None:
        """Cancels what can be cancelled, and gives it a moment to clean up."""
        runners = [r for r in (*self._by_name.values(), self._isolated) if type(r) is _LoopRunner]
        await asyncio.wait(
            [asyncio.wrap_future(runner.thread.submit(runner.interrupt())) for runner in runners],
            timeout=_CLEAN_UP_TIMEOUT,
        )

    async def stop(self) -> None:
        for executor, thread in self._started:
            try:
                await asyncio.wait_for(thread.call(executor.stop()), _STOP_TIMEOUT)
            except Exception:
                log.exception("executor %s did not stop cleanly", type(executor).__name__)
        await asyncio.to_thread(self.observers.close)
        if self._hooks_ran:
            logs.capture.detach()
            await asyncio.to_thread(self.observers.tell, "on_worker_stop", self._worker)
            await asyncio.to_thread(
                self._registry.run_stop_hooks,
                lambda hook: self._task_loop.submit(hook).result(_STOP_TIMEOUT),
            )
        for thread in (self._task_loop, self._executor_loop):
            await asyncio.to_thread(thread.stop)

    async def _run_isolated(self, execution: Execution) -> Any:
        # Few at a time: a worker with 1,000 slots for coroutines has no room for 1,000 processes.
        with execution.untimed():
            await self._isolation.acquire()
        try:
            return await self._executors[PROCESS].run(execution)
        finally:
            self._isolation.release()


def _choose_executors(
    registry: Registry, worker: WorkerInfo, plugins: Plugins
) -> dict[str, Executor]:
    classes = plugins.executors()
    users = dict.fromkeys({ASYNCIO, THREAD, PROCESS} & classes.keys(), "")
    for task in registry.tasks.values():
        name = task.executor_for(task.timeout)
        if name == PROCESS and worker._locator is None:
            raise ConfigError(f"task {task.name!r} runs in a child process, but {NOT_IMPORTABLE}")
        users.setdefault(name, task.name)
    return {name: make_executor(users[name], name, classes) for name in sorted(users)}


def make_executor(task: str, name: str, classes: dict[str, Callable[[], Executor]]) -> Executor:
    if name not in classes:
        raise ConfigError(
            f"task {task!r}: no plugin supplies executor {name!r}{nearest(name, classes)}"
        )
    try:
        executor = classes[name]()
        for method in ("start", "run", "stop"):
            if not inspect.iscoroutinefunction(getattr(executor, method, None)):
                raise TypeError(f"it needs `async def {method}`")
    except Exception as error:
        raise ConfigError(f"executor {name!r} cannot be used: {error}") from None
    return executor
