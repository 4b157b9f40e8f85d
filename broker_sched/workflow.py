"""Workflows built in Python."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel

from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import Job
from broker_sched.model.workflow import FIELD, LITERAL, OUTCOME, PARAM, RESULT
from broker_sched.task import Task
from broker_sched.tasks.values import ANY, InvalidValue


class _Reference:
    def __init__(self, kind: str, target: Any) -> None:
        self._data = {kind: target}


class _Result(_Reference):
    __iter__ = None
    """Or a loop over it would take fields for ever."""

    def __getitem__(self, key: str | int) -> "_Result":
        """An argument that stands for one field of the result."""
        if type(key) not in (str, int):
            raise InvalidJob(f"a field is given by a key or an index, not {type(key).__name__}")
        return _Result(FIELD, [*self._data.get(FIELD, self._data.values()), key])


class Step(_Result):
    """A step of a workflow. As another step's argument, it stands for this step's result."""

    def __init__(self, name: str, task: Task[..., Any, Any] | str, fields: dict[str, Any]) -> None:
        super().__init__(RESULT, name)
        self.name = name
        self._task = task
        self._fields = fields

    @property
    def outcome(self) -> object:
        """An argument that stands for how this step ended: `{"state": ..., "error": ...}`."""
        return _Reference(OUTCOME, self.name)

    def after(self, *steps: "Step | str") -> Self:
        for step in steps:
            if not isinstance(step, Step | str):
                raise InvalidJob(f"after() takes steps or their names, not {type(step).__name__}")
        names = [step if isinstance(step, str) else step.name for step in steps]
        self._fields["after"] = [*self._fields.get("after", ()), *names]
        return self

    def when(self, condition: Literal["succeeded", "failed", "always"]) -> Self:
        self._fields["when"] = condition
        return self

    def for_each(
        self, items: object, *, max_parallel: int | None = None, allow_failures: bool = False
    ) -> Self:
        """Makes this step a fan-out: one job for each item, with the item as its first argument.

        `items` is a list, a param, or a step whose result is a list.
        """
        listed = list(items) if isinstance(items, range | tuple | Iterator) else items
        self._fields |= {
            "for_each": _as_data(listed, self._task),
            "max_parallel": max_parallel,
            "allow_failures": allow_failures,
        }
        return self

    def _to_dict(self) -> dict[str, Any]:
        # The task is read only now, since a blueprint's task gets its app's defaults late.
        job = Job(self._task) if isinstance(self._task, str) else self._task._template
        return job.to_dict() | self._fields


class Workflow:
    """A graph of steps. `params` are the defaults for its runs."""

    def __init__(
        self, name: str, *, params: Mapping[str, Any] | None = None, resumable: bool = True
    ) -> None:
        self.name = name
        self._resumable = resumable
        self._params = dict(params or {})
        self._steps: dict[str, Step] = {}

    def step(
        self, name: str, task: Task[..., Any, Any] | str, /, *args: Any, **kwargs: Any
    ) -> Step:
        """Adds a step. `task` is a task, the result of `task.options(...)`, or a task's name."""
        if not isinstance(name, str):
            raise InvalidJob('a step needs a name first, as in step("merge", merge, totals)')
        if name in self._steps:
            raise InvalidJob(f"the workflow has a duplicate step, {name!r}")
        if not isinstance(task, Task | str):
            raise InvalidJob(f"step {name!r} takes a task or a task's name{_advice_on(task)}")
        arguments = {
            "args": _as_data(args, task),
            "kwargs": {k: _as_data(v, task) for k, v in kwargs.items()},
        }
        self._steps[name] = Step(name, task, arguments)
        return self._steps[name]

    def param(self, name: str) -> object:
        """Returns an argument that stands for the run's param of this name."""
        return _Reference(PARAM, name)

    def to_dict(self) -> dict[str, Any]:
        """Returns the workflow as plain JSON data."""
        steps = {name: step._to_dict() for name, step in self._steps.items()}
        data: dict[str, Any] = {
            "name": self.name,
            "steps": steps,
            "params": ANY.to_data(self._params),
        }
        return data if self._resumable else data | {"resumable": False}


def _advice_on(given: object) -> str:
    if isinstance(given, Workflow):
        return ", not a workflow. Add its steps to this one, or start it from a task"
    if isinstance(given, Job):
        return (
            ", not a prepared job. Give the arguments after the task, as in step(NAME, add, 1, 2)"
        )
    if callable(given):
        return ". Register the function with @app.task first"
    return f", not {type(given).__name__}"


def _as_data(value: Any, task: Task[..., Any, Any] | str) -> Any:
    if isinstance(value, _Reference):
        return value._data
    if isinstance(value, list | tuple):
        return [_as_data(item, task) for item in value]
    if isinstance(value, dict) and not _looks_like_a_reference(value):
        return {key: _as_data(item, task) for key, item in value.items()}
    try:
        if isinstance(value, BaseModel) and isinstance(task, Task):
            data = task._definition.signature.data_for_model(value)
        else:
            data = ANY.to_data(value)
    except InvalidValue as invalid:
        raise InvalidJob(f"a step's argument does not fit: {invalid}") from None
    return {LITERAL: data} if isinstance(data, dict | list) else data


def _looks_like_a_reference(value: dict[Any, Any]) -> bool:
    return len(value) == 1 and str(next(iter(value))).startswith("$")
