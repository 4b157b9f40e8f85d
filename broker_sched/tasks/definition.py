"""A task: a function registered under a name, with the defaults of its jobs."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from broker_sched.model import codec
from broker_sched.model.batch import Batch
from broker_sched.model.errors import ConfigError, InvalidJob
from broker_sched.model.fairness import fair_key_of
from broker_sched.model.job import KEY_OPTIONS, Job, read_job
from broker_sched.model.limits import Limit, Permit, permits_of
from broker_sched.model.masking import is_secret
from broker_sched.model.retry import Retry
from broker_sched.tasks import callables, paths
from broker_sched.tasks.signature import BatchSignature, DurableSignature, Signature, untyped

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
    soft_timeout: float | None = None
    unique: str | None = None
    debounce: float | None = None
    debounce_max: float | None = None
    fair_by: str | None = None
    batch: Batch | None = None
    is_durable: bool = False

    def __post_init__(self) -> None:
        self.is_async = self.function is not None and callables.is_async(self.function)
        self.call: Any = self.function
        """What an attempt calls. An app puts a durable function's runner here."""
        if self.executor and not isinstance(self.executor, str):
            raise self._error(f'executor is a name, like "process", not {self.executor!r}')
        self.executor = self.executor or (ASYNCIO if self.is_async else THREAD)
        defaults = Job(
            self.name,
            queue=self.queue,
            priority=self.priority,
            timeout=self.timeout,
            key="any",  # The key options need one, which each submit brings.
            **self.key_options,
        )
        try:
            checked = read_job(codec.encode(defaults), max_size=10_000)
        except (InvalidJob, TypeError) as error:
            raise self._error(str(error).removeprefix("the job is invalid: ")) from None
        self.queue, self.priority = str(checked.queue), int(checked.priority or 0)
        self.unique = checked.unique
        if not isinstance(self.retry, Retry):
            raise self._error(f"retry must be like Retry(max_retries=3), not {self.retry!r}")
        if self.function is None and self.executor in (ASYNCIO, THREAD, PROCESS):
            raise self._error(f"the {self.executor} executor needs a function")
        wraps_async = self.function and callables.is_async(callables.innermost(self.function))
        if self.executor == (THREAD if self.is_async else None if wraps_async else ASYNCIO):
            kind = "an `async def`" if self.is_async else "a plain `def`"
            raise self._error(f"the {self.executor} executor cannot run {kind}")
        if self.soft_timeout is not None:
            self._check_soft_timeout(self.soft_timeout)
        is_many = isinstance(self.limits, Iterable) and not isinstance(self.limits, str)
        self.limits = list(self.limits) if is_many else [self.limits]  # type: ignore[list-item]
        for limit in self.limits:
            if not isinstance(limit, Limit):
                raise self._error(f'a limit is like Limit("stripe", rate="10/s"), not {limit!r}')
        for path, subject in self._uses_of_paths():
            self._check_path(path, subject)
        if self.batch is not None:
            self._check_batch()
        if self.is_durable:
            self._check_durable()

    @functools.cached_property
    def signature(self) -> Signature:
        """Read at the first use, since a hint may name a class that is defined further down."""
        if self.function is None:
            return untyped(self.name)
        compared = {paths.parameter_of(path) for path, _ in self._uses_of_paths()}
        kind: type[Signature] = Signature if self.batch is None else BatchSignature
        kind = DurableSignature if self.is_durable else kind
        return kind(self.name, self.function, compared=compared)

    @functools.cached_property
    def known_paths(self) -> dict[str, paths.Path]:
        """Those of its limits and of `fair_by`. They need the hints, so they are read late too."""
        found = {}
        for path, subject in self._uses_of_paths():
            try:
                found[path] = paths.Path(path, self.signature)
            except ValueError as error:
                raise self._error(f"{subject}, {error}") from None
        return found

    @property
    def key_options(self) -> dict[str, Any]:
        """The defaults for those of its jobs that have a key."""
        return {name: value for name in KEY_OPTIONS if (value := getattr(self, name)) is not None}

    def executor_for(self, timeout: float | None) -> str:
        # Nothing can stop a thread, so a timeout needs a process.
        needs_process = self.executor == THREAD and (timeout or self.soft_timeout)
        return PROCESS if needs_process else str(self.executor)

    def permits_for(self, job: Job, *, has_started: bool = False) -> list[Permit]:
        """The permits that each attempt must hold. A durable function counts for a rate once."""
        found = (
            permit
            for limit in self.limits
            for permit in permits_of(limit, limit.per and self.known_paths[limit.per].value_in(job))
            if not (has_started and permit.period)
        )
        return list({permit.key: permit for permit in found}.values())

    def fair_key_for(self, job: Job) -> str:
        """The job's own fair key, or else the one that `fair_by` gives it."""
        assert self.fair_by is not None
        if job.fair_key is not None:
            return str(job.fair_key)
        value = self.known_paths[self.fair_by].value_in(job)
        return fair_key_of(value, is_secret=is_secret(self.fair_by))

    def _check_soft_timeout(self, seconds: float) -> None:
        if self.is_async or self.executor not in (THREAD, PROCESS):
            raise self._error(
                "soft_timeout is for a plain `def`. Other tasks are cancelled at their timeout, "
                "and can clean up then"
            )
        if not isinstance(seconds, int | float) or not 0 < seconds < (self.timeout or 1e9):
            raise self._error(f"soft_timeout must be above 0 and below timeout, not {seconds!r}")

    def _check_batch(self) -> None:
        if not isinstance(self.batch, Batch):
            raise self._error(f"batch is like Batch(size=100, wait=1), not {self.batch!r}")
        if self.fair_by is not None:
            raise self._error(
                "give batch or fair_by, not both: turns release too few jobs to fill a batch"
            )

    def _check_durable(self) -> None:
        if self.batch is not None:
            raise self._error("a durable function takes no batch")
        if self.executor not in (ASYNCIO, THREAD, PROCESS) or self.function is None:
            raise self._error("a durable function runs on the executor thread, asyncio or process")
        inner = callables.innermost(self.function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise self._error("a durable function cannot be a generator")
        if callables.is_async(inner) and not self.is_async:
            raise self._error("a decorator on a durable `async def` must be an `async def` too")
        parameters = list(callables.signature_of(self.function).parameters.values())
        # By their text, since hints may not be resolvable yet.
        hints = [str(getattr(p.annotation, "__name__", p.annotation)) for p in parameters]
        own, other = ("AsyncSteps", "Steps") if self.is_async else ("Steps", "AsyncSteps")
        if (
            not parameters
            or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD
            or hints[0] in (other, "int", "str", "float", "bool", "dict", "list", "UUID")
            or {own, other} & set(hints[1:])
        ):
            start = "async def" if self.is_async else "def"
            raise self._error(
                f"a durable function takes its steps first, as in `{start} f(steps: {own}, order)`"
            )

    def _uses_of_paths(self) -> list[tuple[str, str]]:
        """Each path, with the start of a sentence about it."""
        uses = [(each.per, f"limit {each.name!r} is per {each.per!r}") for each in self.limits]
        uses.append((self.fair_by, f"fair_by is {self.fair_by!r}"))
        return [(path, subject) for path, subject in uses if path is not None]

    def _check_path(self, path: object, subject: str) -> None:
        if not isinstance(path, str):
            raise self._error(f'{subject}, which is no path like "customer" or "meta.tenant"')
        if self.function is not None:
            try:
                paths.check(path, callables.signature_of(self.function).parameters)
            except ValueError as error:
                raise self._error(f"{subject}, {error}") from None

    def _error(self, cause: str) -> ConfigError:
        return ConfigError(f"task {self.name!r}: {cause}")


def default_name(function: Callable[..., Any]) -> str:
    """`module.function`, the same whether the module is imported or run as a script."""
    named = callables.named_part(function)
    module = getattr(named, "__module__", None) or "builtins"
    if module in ("__main__", MAIN_IN_CHILD):
        main = sys.modules[module]
        script = Path(getattr(main, "__file__", "__main__"))
        module = main.__spec__.name if main.__spec__ else script.stem
    return f"{module}.{named.__name__}"
