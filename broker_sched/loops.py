"""Event loops on threads of their own, and background tasks that cannot fail unseen."""

import asyncio
import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from broker_sched import threads
from broker_sched.model.errors import ConfigError

T = TypeVar("T")

log = logging.getLogger(__name__)


class LoopThread:
    """An event loop on its own thread, to which other threads give coroutines."""

    def __init__(
        self, name: str, new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop
    ) -> None:
        if threads.are_greenlets():
            raise ConfigError(
                "gevent has patched `threading`, and a worker or server needs real threads: "
                "patch only in the program that submits, not in a module that the app imports"
            )
        self.loop = new_loop()
        self._thread = threading.Thread(
            target=run_until_stopped, args=[self.loop], name=name, daemon=True
        )
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        # The context is empty, or tasks that outlive this call would log as the caller's job.
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, coroutine, self.loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Blocks until the coroutine has run on the loop, and returns its result."""
        future = self.submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the coroutine must not keep running.

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Like `run`, for a caller that is on another event loop."""
        return await asyncio.wrap_future(self.submit(coroutine))

    def stop(self) -> None:
        """Stops the loop and cancels its tasks. A loop that user code blocks is abandoned."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(timeout=3)


def run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    """Runs a loop on this thread. When it is stopped, its tasks are cancelled and it is closed."""
    asyncio.set_event_loop(loop)
    while True:
        try:
            loop.run_forever()
            break
        except (SystemExit, KeyboardInterrupt):
            # asyncio lets these out of any task, and the loop's other tasks must go on.
            log.warning("a background task tried to exit the process")
    if left := asyncio.all_tasks(loop):
        for task in left:
            task.cancel()
        loop.run_until_complete(asyncio.wait(left, timeout=2))
    loop.close()


class BackgroundTasks:
    """Keeps asyncio tasks that nobody awaits alive, and logs their errors.

    The event loop itself holds only weak references to its tasks.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)

    async def wait(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.wait()

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)


async def wait_for(event: asyncio.Event, seconds: float | None) -> bool:
    """Waits for an event, and returns whether it was set in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def first_of(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """Runs the coroutines until one ends, cancels the others, and raises that one's error."""
    await _run_until(coroutines, asyncio.FIRST_COMPLETED)


async def all_of(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """Runs the coroutines like a task group, but raises the first error rather than a group."""
    await _run_until(coroutines, asyncio.FIRST_EXCEPTION)


async def _run_until(coroutines: Sequence[Coroutine[Any, Any, Any]], until: str) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
