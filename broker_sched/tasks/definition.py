"""A task: a function registered under a name, with the defaults of its jobs."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from broker_sched.model import codec
from broker_sched.model.errors import ConfigError, InvalidJob, nearest
from broker_sched.model.job import Job, read_job
from broker_sched.model.limits import Limit, Permit, permits_of
from broker_sched.model.retry import Retry
from broker_sched.tasks.signature import Signature, untyped

ASYNCIO, THREAD, PROCESS = "asyncio", "thread", "process"
MAIN_IN_CHILD = "__mp_main__"


@dataclass
class TaskDefinition:
    name: str
    function: Callable[..., Any] | None
    queue: str
    priority: int | str
    retry: Retry
    timeout: float | None
    executor: str | None
    executor_options: Mapping[str, Any]
    limits: Sequence[Limit]

    def __post_init__(self) -> None:
        self.is_async = inspect.iscoroutinefunction(self.function)
        self.executor = self.executor or (ASYNCIO if self.is_async else THREAD)
        defaults = Job(self.name, queue=self.queue, priority=self.priority, timeout=self.timeout)
        try:
            checked = read_job(codec.encode(defaults), max_size=10_000)
        except (InvalidJob, TypeError) as error:
            raise self._error(str(error).removeprefix("the job is invalid: ")) from None
        self.queue, self.priority = str(checked.queue), int(checked.priority or 0)
        if not isinstance(self.retry, Retry):
            raise self._error(f"retry must be like Retry(max_retries=3), not {self.retry!r}")
        if self.function is None and self.executor in (ASYNCIO, THREAD, PROCESS):
            raise self._error(f"the {self.executor} executor needs a function")
        if self.executor == (THREAD if self.is_async else ASYNCIO):
            kind = "an `async def`" if self.is_async else "a plain `def`"
            raise self._error(f"the {self.executor} executor cannot run {kind}")
        self.limits = [self.limits] if isinstance(self.limits, Limit) else list(self.limits)
        for limit in self.limits:
            self._check_limit(limit)

    @functools.cached_property
    def signature(self) -> Signature:
        """Read at the first use, since a hint may name a class that is defined further down."""
        return Signature(self.name, self.function) if self.function else untyped(self.name)

    def executor_for(self, timeout: float | None) -> str:
        # Nothing can stop a thread, so a timeout needs a process.
        return PROCESS if timeout and self.executor == THREAD else str(self.executor)

    def permits_for(self, job: Job) -> list[Permit]:
        """The permits that each attempt at this job must hold."""
        found = (
            permit
            for limit in self.limits
            for permit in permits_of(
                limit, limit.per and self.signature.value_of(limit.per, job.args, job.kwargs)
            )
        )
        return list({permit.key: permit for permit in found}.values())

    def _check_limit(self, limit: Limit) -> None:
        if not isinstance(limit, Limit):
            raise self._error(f'a limit is like Limit("stripe", rate="10/s"), not {limit!r}')
        if limit.per is not None and self.function is not None:
            parameters = inspect.signature(self.function).parameters
            takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
            if limit.per not in parameters and not takes_any:
                hint = nearest(limit.per, parameters)
                raise self._error(
                    f"limit {limit.name!r} is per {limit.per!r}, which is no parameter{hint}"
                )

    def _error(self, cause: str) -> ConfigError:
        return ConfigError(f"task {self.name!r}: {cause}")


def default_name(function: Callable[..., Any]) -> str:
    """`module.function`, the same whether the module is imported or run as a script."""
    module = function.__module__
    if module in ("__main__", MAIN_IN_CHILD):
        main = sys.modules[module]
        script = Path(getattr(main, "__file__", "__main__"))
        module = main.__spec__.name if main.__spec__ else script.stem
    return f"{module}.{function.__name__}"
