"""The task `http.request`, and its executor. httpx is imported with the first such job."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import StringConstraints

from broker_sched.hooks import Execution, WorkerInfo
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.model.priority import Priority
from broker_sched.model.retry import Retry
from broker_sched.tasks.definition import TaskDefinition

if TYPE_CHECKING:
    from broker_sched.builtin.http.calls import Caller

HTTP = "http"
TASK = "http.request"
LOOPBACK = ("localhost", "127.0.0.1", "[::1]")

_Method = Annotated[
    str, StringConstraints(strip_whitespace=True, to_upper=True, pattern=r"^[A-Za-z]{1,20}$")
]
_Name = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9_.-]+$")]
_Value = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[\t -~]*$")]


async def _arguments(
    url: str,
    *,
    method: _Method | None = None,
    headers: dict[_Name, _Value | int] | None = None,
    bearer_token: _Value | None = None,
    payload: Any = None,
) -> Any:
    """Only its signature is used. A secret has to come by name, so that a status can mask it."""


def task() -> TaskDefinition:
    return TaskDefinition(
        TASK, _arguments, DEFAULT_QUEUE, Priority.MEDIUM, Retry(), 10, HTTP, {}, ()
    )


class HttpExecutor:
    async def start(self, worker: WorkerInfo) -> None:
        self._worker = worker
        self._caller: Caller | None = None

    async def run(self, execution: Execution) -> Any:
        args, kwargs = execution.arguments()
        if self._caller is None:
            with execution.untimed():
                from broker_sched.builtin.http.calls import Caller

                self._caller = Caller(self._worker._settings.http_allow_hosts)
        return await self._caller.call(execution.job.id, *args, **kwargs)

    async def stop(self) -> None:
        if self._caller is not None:
            await self._caller.close()
