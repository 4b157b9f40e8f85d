"""A task's parameters and result, checked and converted by its type hints."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError

from broker_sched.model.errors import ConfigError, InvalidJob, nearest
from broker_sched.model.states import Reason
from broker_sched.tasks.values import ANY, InvalidValue, ValueAdapter

Arguments = tuple[list[Any], dict[str, Any]]
_Parameter = inspect.Parameter


class Signature:
    def __init__(self, task: str, function: Callable[..., Any]) -> None:
        self._task = task
        self._signature = inspect.signature(function)
        try:
            hints = typing.get_type_hints(function, include_extras=True)
        except NameError as error:
            raise ConfigError(
                f"task {task!r} has a type hint that cannot be resolved ({error}): "
                "import it at module level, outside `if TYPE_CHECKING`"
            ) from None
        self._adapters = {name: self._adapter(name, hints) for name in self._signature.parameters}
        self.result = self._adapter("return", hints)
        # Binding is slow, and a task is called in only a few ways.
        self._parameters_for = functools.lru_cache(maxsize=64)(self._bind)

    def load(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return self._convert(ValueAdapter.load, args, kwargs)

    def dump(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return self._convert(ValueAdapter.to_data, args, kwargs)

    def value_of(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A parameter's value as JSON data, without running any validator."""
        if name in kwargs or name not in self._signature.parameters:
            return kwargs.get(name)
        position, parameter = list(self._adapters).index(name), self._signature.parameters[name]
        if position < len(args) and parameter.kind is not _Parameter.KEYWORD_ONLY:
            return args[position]
        try:
            return ANY.to_data(parameter.default)
        except InvalidValue:  # It has no default, so the job will be refused.
            return None

    def data_for(self, name: str, value: Any) -> Any:
        """What `value_of` gives for a job with that value."""
        parameters = self._signature.parameters
        if name not in parameters:
            if any(p.kind is _Parameter.VAR_KEYWORD for p in parameters.values()):
                return ANY.to_data(value)
            raise self._refusal(f"no parameter {name!r}{nearest(name, parameters)}")
        try:
            return self._adapters[name].to_data(value)
        except InvalidValue as invalid:
            raise self._refusal(f"argument {name!r}: {invalid}") from None

    def _convert(
        self,
        convert: Callable[[ValueAdapter, Any], Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Arguments:
        parameters = self._parameters_for(len(args), *kwargs)
        values = []
        for parameter, value in zip(parameters, (*args, *kwargs.values()), strict=True):
            try:
                values.append(convert(self._adapters[parameter], value))
            except InvalidValue as invalid:
                raise self._refusal(f"argument {parameter!r}: {invalid}") from None
        if not kwargs:
            return values, {}
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))

    def _bind(self, positional: int, /, *keywords: str) -> list[str]:
        """The parameter that takes each argument."""
        parameters = self._signature.parameters
        if not any(p.kind is _Parameter.VAR_KEYWORD for p in parameters.values()):
            for keyword in set(keywords) - parameters.keys():
                raise self._refusal(f"no parameter {keyword[:100]!r}{nearest(keyword, parameters)}")
        try:
            bound = self._signature.bind(
                *range(positional), **{name: positional + n for n, name in enumerate(keywords)}
            )
        except TypeError as error:
            raise self._refusal(str(error)) from None
        names: dict[int, str] = {}
        for name, taken in bound.arguments.items():
            indexes = taken.values() if isinstance(taken, dict) else taken
            names |= dict.fromkeys([indexes] if isinstance(indexes, int) else indexes, name)
        return [names[index] for index in range(len(names))]

    def _adapter(self, name: str, hints: dict[str, Any]) -> ValueAdapter:
        if hints.get(name, Any) in (Any, typing.NoReturn, typing.Never):
            return ANY
        try:
            return ValueAdapter(hints[name])
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise ConfigError(
                f"task {self._task!r}: the hint of {name!r}, {hints[name]!r}, cannot travel as "
                f"JSON. {error.message.splitlines()[0].partition('. Set ')[0]}"
            ) from None

    def _refusal(self, cause: str) -> InvalidJob:
        return InvalidJob(
            f"the arguments do not fit task {self._task!r}: {cause}", Reason.INVALID_ARGUMENTS
        )


def _anything(*args: Any, **kwargs: Any) -> Any: ...


def untyped(task: str) -> Signature:
    """A signature that takes anything, for a task whose function is not in this process."""
    return Signature(task, _anything)
