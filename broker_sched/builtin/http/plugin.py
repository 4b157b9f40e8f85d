"""The task `http.request`, and its executor. Only a worker that may call a host loads httpx."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import StringConstraints

from broker_sched.hooks import Execution, Executor, TaskRegistry, WorkerInfo, hookimpl

if TYPE_CHECKING:
    from broker_sched.builtin.http.calls import Caller

_EXECUTOR = "http"
_TASK = "http.request"
_TIMEOUT = 10

_Method = Annotated[
    str, StringConstraints(strip_whitespace=True, to_upper=True, pattern=r"^[A-Za-z]{1,20}$")
]
_Name = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9_.-]+$")]
_Value = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[\t -~]*$")]


@hookimpl
def executors() -> dict[str, Callable[[], Executor]]:
    return {_EXECUTOR: HttpExecutor}


@hookimpl
def register_tasks(registry: TaskRegistry) -> None:
    registry.add(_arguments, name=_TASK, executor=_EXECUTOR, timeout=_TIMEOUT)


async def _arguments(
    url: str,
    *,
    method: _Method | None = None,
    headers: dict[_Name, _Value | int] | None = None,
    bearer_token: _Value | None = None,
    payload: Any = None,
) -> Any:
    """Declares the task's arguments, and is never called.

    A secret must be given by name, because a status masks arguments by their names.
    """


class HttpExecutor:
    async def start(self, worker: WorkerInfo) -> None:
        self._allowed_hosts = worker.setting("http_allow_hosts")
        self._caller: Caller | None = None
        if self._allowed_hosts:  # Now, since that takes up to a second and a call may be timed.
            self._caller = self._make_caller()

    async def run(self, execution: Execution) -> Any:
        args, kwargs = execution.arguments()
        if self._caller is None:
            with execution.untimed():
                self._caller = self._make_caller()
        return await self._caller.call(execution.job.id, *args, **kwargs)

    async def stop(self) -> None:
        if self._caller is not None:
            await self._caller.aclose()

    def _make_caller(self) -> "Caller":
        from broker_sched.builtin.http import calls

        calls.silence_httpx_in(_TASK)
        return calls.Caller(self._allowed_hosts)
