"""A task's parameters and result, checked and converted by its type hints."""

import contextlib
import functools
import inspect
import types
import typing
from collections import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Optional

from pydantic import BaseModel, PydanticUndefinedAnnotation, PydanticUserError

from broker_sched.model.errors import ConfigError, InvalidJob, nearest
from broker_sched.model.states import Reason
from broker_sched.tasks import callables, fidelity
from broker_sched.tasks.values import ANY, InvalidValue, ValueAdapter, read_back

Arguments = tuple[list[Any], dict[str, Any]]
_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_STREAMS = (abc.Iterator, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable)


class SurplusArguments(InvalidJob):
    """The call would fit but for further arguments, which a newer version of the task may take."""


class Signature:
    def __init__(
        self, task: str, function: Callable[..., Any], compared: abc.Container[object] = ()
    ) -> None:
        """Raises `ConfigError` for a hint that cannot work, unless no job needs that parameter.

        The parameters in `compared` put jobs into groups, so equal values must get equal data.
        """
        self._compared = compared
        self._task = task
        self._function = function
        self._is_decorated = callables.is_decorated(function)
        self._signature = self._parameters_of(function)
        self._adapters: dict[str, ValueAdapter] = {}
        self._unusable: dict[str, str] = {}
        """Why no job can give a parameter, by the parameter's name."""
        for parameter in self._signature.parameters.values():
            self._add(parameter)
        self._positional = [
            name
            for name, parameter in self._signature.parameters.items()
            # A decorator is taken to fill those that no job can give.
            if parameter.kind in _POSITIONAL and not (self._is_decorated and name in self._unusable)
        ]
        self._loaders = {name: adapter.load for name, adapter in self._adapters.items()}
        self._dumpers = {
            name: functools.partial(self._dump_one, name, adapter)
            for name, adapter in self._adapters.items()
        }
        self.result = self._result_adapter()
        # Binding is slow, and a task is called in only a few ways.
        self._parameters_for = functools.lru_cache(maxsize=64)(self._bind)

    def load(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return self._convert(self._loaders, args, kwargs)

    def dump(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """The arguments as JSON data. It warns of each that would not arrive as it is."""
        return self._convert(self._dumpers, args, kwargs)

    def hint_of(self, name: str) -> Any:
        return self._adapters.get(name, ANY).hint

    def value_of(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A parameter's value as JSON data, without running any validator."""
        if name in kwargs or name not in self._signature.parameters:
            return kwargs.get(name)
        if name in (positional := self._positional[: len(args)]):
            return args[positional.index(name)]
        try:
            return ANY.to_data(self._signature.parameters[name].default)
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
            return fidelity.closest_data(self._adapters.get(name, ANY), value)[0]
        except InvalidValue as invalid:
            raise self._refusal(f"argument {name!r}: {invalid}") from None

    def is_same(self, name: str, data: Any, other: Any) -> bool:
        """Whether two values of a parameter are equal, also if they leave out other defaults."""
        adapter = self._adapters.get(name, ANY)
        with contextlib.suppress(InvalidValue):
            return bool(
                data == other
                or adapter.dump(adapter.load(data)) == adapter.dump(adapter.load(other))
            )
        return False

    def data_for_model(self, model: BaseModel) -> Any:
        """A model as JSON data for a parameter that takes it, where it is not known for which."""
        for name, adapter in self._adapters.items():
            with contextlib.suppress(InvalidValue):
                if not adapter.is_any and adapter.check(model) is model:
                    return fidelity.closest_data(adapter, model, keep_unset=name in self._compared)[
                        0
                    ]
        return ANY.to_data(model)

    def _dump_one(self, parameter: str, adapter: ValueAdapter, value: Any) -> Any:
        if type(value) in adapter.exact_types:
            return read_back(adapter.dump(value))
        data, loss = fidelity.closest_data(adapter, value, keep_unset=parameter in self._compared)
        if loss is not None:
            fidelity.warn(f"argument {parameter!r} of task {self._task!r}", loss)
        return data

    def _convert(
        self,
        converters: Mapping[str, Callable[[Any], Any]],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Arguments:
        parameters = self._parameters_for(len(args), *kwargs)
        values = []
        for parameter, value in zip(parameters, (*args, *kwargs.values()), strict=True):
            try:
                values.append(converters[parameter](value))
            except InvalidValue as invalid:
                raise self._refusal(f"argument {parameter!r}: {invalid}") from None
        if not kwargs:
            return values, {}
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))

    # Which parameter takes which argument

    def _parameters_of(self, function: Callable[..., Any]) -> inspect.Signature:
        return callables.signature_of(function)

    def _bind(self, count: int, /, *keywords: str) -> list[str]:
        """The parameter that takes each argument: `count` by position, and then the keywords."""
        parameters = self._signature.parameters
        rest = {p.kind: p.name for p in parameters.values() if p.kind in _VARIADIC}
        by_keyword = [
            name
            for name, p in parameters.items()
            if p.kind in (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
        ]
        positional = self._positional[:count]
        for name in keywords:
            if name in positional and name in by_keyword:
                raise self._refusal(f"multiple values for argument {name!r}")
        takers: list[str | None] = [*positional]
        takers += [rest.get(_Parameter.VAR_POSITIONAL)] * (count - len(positional))
        takers += [k if k in by_keyword else rest.get(_Parameter.VAR_KEYWORD) for k in keywords]
        for name in self._unusable.keys() & takers:
            raise self._refusal(self._unusable[name])
        missing = [
            name
            for name, p in parameters.items()
            if p.default is p.empty and p.kind not in _VARIADIC and name not in takers
        ]
        if self._is_decorated:
            missing = []  # The decorator may supply them.
        if None in takers:
            cause = self._describe_surplus(takers[:count], keywords, by_keyword)
            raise self._refusal(cause, InvalidJob if missing else SurplusArguments)
        if missing:
            raise self._refusal(f"missing a required argument: {missing[0]!r}{self._method_hint()}")
        return [name for name in takers if name is not None]

    def _describe_surplus(
        self, positional: Sequence[str | None], keywords: Sequence[str], known: list[str]
    ) -> str:
        if None in positional:
            return "; ".join(["too many positional arguments", *self._unusable.values()])
        unknown = next(keyword for keyword in keywords if keyword not in known)
        return f"no parameter {unknown[:100]!r}{nearest(unknown, known)}"

    def _method_hint(self) -> str:
        if next(iter(self._signature.parameters)) not in ("self", "cls"):
            return ""
        return "; a job has no object, so register a bound method, as in app.task(mailer.send)"

    # Hints

    def _add(self, parameter: inspect.Parameter) -> None:
        def adjust(hint: Any) -> Any:
            if typing.get_origin(hint) is abc.Iterable:  # pydantic's can be read only once.
                hint = list[typing.get_args(hint) or Any]  # type: ignore[misc]
            # As in `cc: str = None`.
            return Optional[hint] if parameter.default is None else hint  # noqa: UP045

        try:
            adapter = self._adapter(parameter.name, parameter.annotation, adjust)
            self._adapters[parameter.name] = adapter
        except ConfigError as error:
            if parameter.default is parameter.empty and not self._is_decorated:
                raise ConfigError(f"task {self._task!r}: {error}") from None
            self._unusable[parameter.name] = str(error)

    def _result_adapter(self) -> ValueAdapter:
        try:
            return self._adapter("return", self._signature.return_annotation, _final_result)
        except ConfigError as error:
            if self._is_decorated:  # The decorator may return something else.
                return ANY
            raise ConfigError(f"task {self._task!r}: {error}") from None

    def _adapter(self, name: str, written: Any, adjust: Callable[[Any], Any]) -> ValueAdapter:
        try:
            hint = callables.resolve_hint(written, self._function)
            if hint in (Any, typing.NoReturn, typing.Never):
                return ANY
            return ValueAdapter(adjust(hint))
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise ConfigError(
                f"the hint of {name!r}, {hint!r}, cannot travel as JSON. "
                + error.message.splitlines()[0].partition(". Set ")[0]
            ) from None
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            raise ConfigError(
                f"{name!r} has a type hint that cannot be resolved ({error}): "
                "import it at module level, outside `if TYPE_CHECKING`"
            ) from None

    def _refusal(self, cause: str, kind: type[InvalidJob] = InvalidJob) -> InvalidJob:
        return kind(
            f"the arguments do not fit task {self._task!r}: {cause}", Reason.INVALID_ARGUMENTS
        )


class BatchSignature(Signature):
    """A batch function as its jobs see it: it takes one item, and returns one result."""

    def _refusal(self, cause: str, kind: type[InvalidJob] = InvalidJob) -> InvalidJob:
        return super()._refusal(
            f"{cause}. A job of a batch function has one item of its list", kind
        )

    def _parameters_of(self, function: Callable[..., Any]) -> inspect.Signature:
        whole = callables.signature_of(function)
        first, *others = [*whole.parameters.values(), None]
        is_missing = (p and p.default is p.empty and p.kind not in _VARIADIC for p in others)
        if (
            first is None
            or first.kind not in _POSITIONAL
            or (any(is_missing) and not self._is_decorated)
        ):
            raise ConfigError(
                f"task {self._task!r}: a batch function takes one list, as in "
                "`def insert(events: list[Event])`. Put several values into one item"
            )
        return whole.replace(parameters=[first.replace(default=first.empty)])

    def _adapter(self, name: str, written: Any, adjust: Callable[[Any], Any]) -> ValueAdapter:
        def of_one(hint: Any) -> Any:
            lists = [each for each in _alternatives(adjust(hint)) if each is not type(None)]
            if not all((typing.get_origin(each) or each) in _LISTS for each in lists):
                raise ConfigError(
                    f"the hint of {name!r} is {hint!r}, but a batch function takes a list, and "
                    "returns a list or None"
                )
            items = [_alternatives((*typing.get_args(each), Any)[0]) for each in lists]
            kinds = [kind for each in items for kind in each]
            if name == "return":
                kinds = [kind for kind in kinds if not _is_exception(kind)]
                if not kinds or type(None) in _alternatives(adjust(hint)):
                    kinds.append(type(None))
            return Any if Any in kinds else typing.Union[tuple(kinds)]  # noqa: UP007

        return super()._adapter(name, written, of_one)


class DurableSignature(Signature):
    """A durable function as its jobs see it, without its steps."""

    def _parameters_of(self, function: Callable[..., Any]) -> inspect.Signature:
        whole = callables.signature_of(function)
        return whole.replace(parameters=list(whole.parameters.values())[1:])


def result_adapter_of(function: Callable[..., Any]) -> ValueAdapter:
    """For the result of a step's function. With no hint that can work, that is plain JSON data."""
    plain = getattr(function, "__func__", function)
    # Only what holds on to nothing is cached, so that no step's data is kept alive.
    is_lasting = isinstance(plain, types.FunctionType) and not (
        plain.__closure__ or plain.__defaults__
    )
    return _cached_result_adapter(plain) if is_lasting else _result_adapter(function)


def _result_adapter(function: Callable[..., Any]) -> ValueAdapter:
    inner = callables.innermost(function)
    try:
        is_class = inspect.isclass(inner)
        written = inner if is_class else callables.signature_of(function).return_annotation
        return _adapter_for(_final_result(callables.resolve_hint(written, function)))
    except (PydanticUserError, NameError, AttributeError, TypeError, SyntaxError):
        return ANY


_cached_result_adapter = functools.lru_cache(maxsize=1024)(_result_adapter)


@functools.lru_cache(maxsize=1024)
def _adapter_for(hint: Any) -> ValueAdapter:
    return ANY if hint is Any else ValueAdapter(hint)


def _alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _is_exception(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, BaseException)


def _final_result(hint: Any) -> Any:
    """The hint of a job's result, for which awaitables are awaited and iterators are listed."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint) or (Any,)
    if origin in (abc.Awaitable, abc.Coroutine):
        return arguments[-1]
    return list[arguments[0]] if origin in _STREAMS else hint  # type: ignore[valid-type]


def _anything(*args: Any, **kwargs: Any) -> Any: ...


def untyped(task: str) -> Signature:
    """A signature that takes anything, for a task whose function is not in this process."""
    return Signature(task, _anything)
