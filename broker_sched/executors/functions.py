"""The built-in plugin `functions`, which supplies the executors that run Python functions."""

from collections.abc import Callable

from broker_sched.executors.process.pool import ProcessExecutor
from broker_sched.executors.thread import ThreadExecutor
from broker_sched.hooks import Executor, WorkerInfo, hookimpl
from broker_sched.tasks.definition import ASYNCIO, PROCESS, THREAD
from broker_sched.tasks.execution import await_function


class AsyncioExecutor:
    """Awaits an `async def` on the worker's loop for tasks."""

    run = staticmethod(await_function)

    async def start(self, worker: WorkerInfo) -> None:
        pass

    async def stop(self) -> None:
        pass


@hookimpl
def executors() -> dict[str, Callable[[], Executor]]:
    return {ASYNCIO: AsyncioExecutor, THREAD: ThreadExecutor, PROCESS: ProcessExecutor}
