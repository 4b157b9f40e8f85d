"""The plugin that every worker loads."""

from collections.abc import Callable

from broker_sched.builtin.coroutines import AsyncioExecutor
from broker_sched.builtin.pool import ProcessExecutor
from broker_sched.builtin.threads import ThreadExecutor
from broker_sched.hooks import Executor, hookimpl
from broker_sched.tasks.definition import ASYNCIO, PROCESS, THREAD


@hookimpl
def executors() -> dict[str, Callable[[], Executor]]:
    return {ASYNCIO: AsyncioExecutor, THREAD: ThreadExecutor, PROCESS: ProcessExecutor}
