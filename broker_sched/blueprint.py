"""Defining tasks, with an app or before there is one."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import timedelta
from types import ModuleType
from typing import (
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from broker_sched.client.submitting import in_seconds
from broker_sched.model.batch import Batch
from broker_sched.model.errors import ConfigError, InvalidJob, nearest
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.model.limits import Limit
from broker_sched.model.priority import Priority
from broker_sched.model.retry import Retry
from broker_sched.task import Binding, Task
from broker_sched.tasks.definition import TaskDefinition, default_name
from broker_sched.tasks.origin import Origin

P = ParamSpec("P")
R = TypeVar("R")

Options = dict[str, Any]
"""The options that were given for a task, without those that it leaves to the defaults."""

_DEFAULTS: Options = {
    "queue": DEFAULT_QUEUE,
    "priority": Priority.MEDIUM,
    "retry": Retry(),
    "timeout": None,
    "soft_timeout": None,
    "executor": None,
    "executor_options": None,
    "limits": (),
    "unique": None,
    "debounce": None,
    "debounce_max": None,
    "fair_by": None,
    "batch": None,
    "is_durable": False,
}
_NOT_GIVEN: Any = ...


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R, R]: ...


class _BatchDecorator(Protocol):
    """A direct call takes the list and a submit takes one item, which no one type can say."""

    def __call__(self, function: Callable[..., R], /) -> Task[..., R, Any]: ...


class _DurableDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> Task[P, R, R]: ...


class _TaskOptions(TypedDict, total=False):
    name: str | None
    queue: str
    priority: int | str
    retry: Retry
    timeout: float | timedelta | None
    soft_timeout: float | timedelta | None
    executor: str | None
    executor_options: Mapping[str, Any] | None
    limits: Sequence[Limit]
    unique: Literal["retained", "unfinished", "unstarted"]
    debounce: float | timedelta
    debounce_max: float | timedelta
    fair_by: str


class TaskOwner:
    """What `App` and `Blueprint` have in common: tasks are defined on them."""

    _defaults: Options

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R, R]: ...
    @overload
    def task(self, *, batch: Batch, **options: Unpack[_TaskOptions]) -> _BatchDecorator: ...
    @overload
    def task(self, **options: Unpack[_TaskOptions]) -> _Decorator: ...
    def task(self, function: Any = None, /, **defaults: Any) -> Any:  # type: ignore[misc]
        """Registers a function as a task. Use it with or without parentheses."""

        def register(function: Callable[..., Any]) -> Task[..., Any, Any]:
            if isinstance(function, classmethod):
                raise ConfigError("register a class's bound method, as in app.task(Mailer.send)")
            if not callable(function):
                raise ConfigError("@app.task takes a function; give its name as name=")
            options = dict(defaults)
            return self._add(options.pop("name", None) or default_name(function), function, options)

        return register if function is None else register(function)

    @overload
    def durable(
        self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def durable(self, function: Callable[Concatenate[Any, P], R], /) -> Task[P, R, R]: ...
    @overload
    def durable(self, **options: Unpack[_TaskOptions]) -> _DurableDecorator: ...
    def durable(self, function: Any = None, /, **options: Any) -> Any:  # type: ignore[misc]
        """Registers a function that takes its `Steps` first, and may wait for any time."""
        register = self.task(**options, is_durable=True)  # type: ignore[call-overload]
        return register if function is None else register(function)

    def declare(
        self,
        name: str,
        *,
        executor: str,
        executor_options: Mapping[str, Any] | None = None,
        queue: str = _NOT_GIVEN,
        priority: int | str = _NOT_GIVEN,
        retry: Retry = _NOT_GIVEN,
        timeout: float | timedelta | None = _NOT_GIVEN,
        limits: Sequence[Limit] = (),
    ) -> Task[..., Any, Any]:
        """Registers a task with no function, for an executor that needs none."""
        options: Options = {
            "executor": executor,
            "executor_options": executor_options,
            "queue": queue,
            "priority": priority,
            "retry": retry,
            "timeout": timeout,
            "limits": limits,
        }
        return self._add(name, None, {k: v for k, v in options.items() if v is not _NOT_GIVEN})

    def _set_defaults(self, **defaults: Any) -> None:
        self._defaults = {name: value for name, value in defaults.items() if value is not None}
        try:
            define("any", print, self._defaults)
        except ConfigError as error:
            cause = str(error).removeprefix("task 'any': ")
            raise ConfigError(f"the defaults of the {type(self).__name__}: {cause}") from None

    def _add(
        self, name: str, function: Callable[..., Any] | None, options: Options
    ) -> Task[..., Any, Any]:
        raise NotImplementedError


Include = Callable[[str, Callable[..., Any] | None, Options], Binding]
"""Registers a task with one app."""


class Blueprint(TaskOwner):
    """Tasks that belong to no app yet, as in a reusable package. An app lists it in `include`.

    Its defaults override the app's. The tasks submit through the app that included them last.
    """

    def __init__(
        self,
        *,
        queue: str | None = None,
        priority: int | str | None = None,
        retry: Retry | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        self._set_defaults(queue=queue, priority=priority, retry=retry, timeout=timeout)
        self._tasks: list[tuple[Task[..., Any, Any], Options, Origin]] = []
        self._apps: list[Include] = []

    def _add(
        self, name: str, function: Callable[..., Any] | None, options: Options
    ) -> Task[..., Any, Any]:
        options = self._defaults | options
        task: Task[..., Any, Any] = Task(Binding(define(name, function, options), None))
        for include in self._apps:
            task._binding.become(include(name, function, options))
        origin = Origin.here()
        self._tasks = [t for t in self._tasks if t[0].name != name or not origin.repeats(t[2])]
        self._tasks.append((task, options, origin))
        return task

    def _include_in(self, include: Include) -> None:
        self._apps.append(include)
        for task, options, _ in self._tasks:
            task._binding.become(include(task.name, task._definition.function, options))


def refuse_stray_blueprints(module: ModuleType) -> None:
    """Including a module by name does not include its blueprint: submitters would not know."""
    for name, value in vars(module).items():
        if type(value) is Blueprint and not value._apps:
            raise ConfigError(
                f"{module.__name__}.{name} is a Blueprint that no app includes: import it, and "
                f"write App(include=[{name}]) in place of its module's name"
            )


def define(name: str, function: Callable[..., Any] | None, options: Options) -> TaskDefinition:
    for option in options.keys() - _DEFAULTS.keys():
        hint = nearest(option, ["name", *_DEFAULTS.keys() - {"is_durable"}])
        raise ConfigError(f"task {name!r}: unknown option {option!r}{hint}")
    fields = _DEFAULTS | options
    try:
        durations = ("timeout", "soft_timeout", "debounce", "debounce_max")
        fields |= {key: in_seconds(fields[key]) for key in durations}
    except InvalidJob as error:
        raise ConfigError(f"task {name!r}: {error}") from None
    fields["executor_options"] = fields["executor_options"] or {}
    return TaskDefinition(name, function, **fields)
