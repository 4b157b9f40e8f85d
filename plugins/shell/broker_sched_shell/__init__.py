"""The executor `shell`, which runs the programs that an app declares."""

from collections.abc import Callable

from broker_sched.hooks import Executor, hookimpl
from broker_sched_shell.commands import Arg, command
from broker_sched_shell.executor import ProgramFailed, ShellExecutor

__all__ = ["Arg", "ProgramFailed", "command"]


@hookimpl
def executors() -> dict[str, Callable[[], Executor]]:
    return {"shell": ShellExecutor}
