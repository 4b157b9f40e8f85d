"""The executor for `async def`."""

from broker_sched.hooks import WorkerInfo
from broker_sched.tasks.execution import await_function


class AsyncioExecutor:
    run = staticmethod(await_function)

    async def start(self, worker: WorkerInfo) -> None:
        pass

    async def stop(self) -> None:
        pass
