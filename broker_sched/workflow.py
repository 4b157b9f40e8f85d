"""Workflows built in Python."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import Job
from broker_sched.model.workflow import LITERAL, OUTCOME, PARAM, RESULT
from broker_sched.task import Task
from broker_sched.tasks.values import ANY, InvalidValue


class _Reference:
    def __init__(self, kind: str, name: str) -> None:
        self._data = {kind: name}


class Step(_Reference):
    """A step of a workflow. As another step's argument, it stands for this step's result."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        super().__init__(RESULT, name)
        self.name = name
        self._fields = fields

    @property
    def outcome(self) -> object:
        """An argument that stands for how this step ended: `{"state": ..., "error": ...}`."""
        return _Reference(OUTCOME, self.name)

    def after(self, *steps: "Step | str") -> Self:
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
        listed = list(items) if isinstance(items, range | tuple) else items
        self._fields |= {
            "for_each": _as_data(listed),
            "max_parallel": max_parallel,
            "allow_failures": allow_failures,
        }
        return self


class Workflow:
    """A graph of steps. `params` are the defaults for its runs."""

    def __init__(self, name: str, *, params: Mapping[str, Any] | None = None) -> None:
        self.name = name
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
        job = Job(task) if isinstance(task, str) else task._template
        arguments = {"args": _as_data(args), "kwargs": {k: _as_data(v) for k, v in kwargs.items()}}
        self._steps[name] = Step(name, job.to_dict() | arguments)
        return self._steps[name]

    def param(self, name: str) -> object:
        """Returns an argument that stands for the run's param of this name."""
        return _Reference(PARAM, name)

    def to_dict(self) -> dict[str, Any]:
        """Returns the workflow as plain JSON data."""
        steps = {name: dict(step._fields) for name, step in self._steps.items()}
        return {"name": self.name, "steps": steps, "params": ANY.to_data(self._params)}


def _as_data(value: Any) -> Any:
    if isinstance(value, _Reference):
        return value._data
    if isinstance(value, list | tuple):
        return [_as_data(item) for item in value]
    if isinstance(value, dict) and not _looks_like_a_reference(value):
        return {key: _as_data(item) for key, item in value.items()}
    try:
        data = ANY.to_data(value)
    except InvalidValue as invalid:
        raise InvalidJob(f"a step's argument does not fit: {invalid}") from None
    return {LITERAL: data} if isinstance(data, dict | list) else data


def _looks_like_a_reference(value: dict[Any, Any]) -> bool:
    return len(value) == 1 and str(next(iter(value))).startswith("$")
