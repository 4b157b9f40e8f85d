"""Paths, which name one value of a job: "customer", "order.tenant" or "meta.tenant"."""

import contextlib
import dataclasses
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import AliasChoices, RootModel

from broker_sched.model.errors import nearest
from broker_sched.model.job import Job
from broker_sched.tasks.signature import Signature
from broker_sched.tasks.values import ANY, InvalidValue, ValueAdapter

_META = "meta"


def parameter_of(path: str) -> str:
    return path.partition(".")[0]


def check(path: str, parameters: Mapping[str, inspect.Parameter]) -> None:
    """Raises `ValueError`, with the end of a sentence about the path."""
    first, *rest = path.split(".")
    if rest and not all(part and part == part.strip() for part in rest):
        raise ValueError('which is no path like "order.tenant" or "meta.tenant"')
    if rest and first == _META:
        if _META in parameters:
            raise ValueError("which could mean the job's meta or the parameter: rename that")
    elif first not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        what = f"but {first!r} is" if rest else "which is"
        raise ValueError(f"{what} no parameter{nearest(first, parameters)}")


class _Field(NamedTuple):
    names: Sequence[str]
    """Its spellings in a job's JSON. The first that is there counts."""
    hint: Any = Any
    default: Any = None


class Path:
    """Finds the value that the task will get, however a client has spelt it.

    It follows the hints and runs no validator, since a worker asks on its connection's loop.
    """

    def __init__(self, path: str, signature: Signature) -> None:
        """Raises `ValueError` like `check`, if the hints rule the path out."""
        self._path = path
        self._signature = signature
        self._parameter, *rest = path.split(".")
        self._fields = []
        hint = _bare(signature.hint_of(self._parameter))
        for part in rest:
            self._fields.append(field := _field_of(hint, part))
            hint = _bare(field.hint)
        self._speller = ValueAdapter(hint) if hint in (int, UUID) else None

    def value_in(self, job: Job) -> Any:
        """The JSON data at this path, or None if the job has none there."""
        if self._path in job.kwargs and self._fields:  # A keyword argument's name may hold a dot.
            return job.kwargs[self._path]
        value: Any = job.meta
        if self._parameter != _META or not self._fields:
            value = self._signature.value_of(self._parameter, job.args, job.kwargs)
        for field in self._fields:
            if isinstance(value, list | tuple):
                value = dict(zip(map(str, range(len(value))), value, strict=True))
            if not isinstance(value, Mapping):
                return None
            value = next((value[name] for name in field.names if name in value), field.default)
        if self._speller is not None:
            with contextlib.suppress(InvalidValue):  # The job will be refused.
                return self._speller.to_data(self._speller.load(value))
        return value


def _bare(hint: Any) -> Any:
    """A hint without `Annotated` and `| None`."""
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _bare(members[0])
    named = [member for member in members if member is not type(None)]
    is_optional = origin in (typing.Union, types.UnionType) and len(named) == 1
    return _bare(named[0]) if is_optional else hint


def _field_of(hint: Any, name: str) -> _Field:
    fields = _fields_of(hint)
    for field in fields.values():
        if name in field.names:
            return field
    if fields and getattr(hint, "model_config", {}).get("extra") != "allow":
        raise ValueError(f"but {hint.__name__} has no field {name!r}{nearest(name, fields)}")
    return _Field([name])


def _fields_of(hint: Any) -> dict[str, _Field]:
    """The fields of a class, if it says which it has."""
    if not isinstance(hint, type) or issubclass(hint, RootModel):
        return {}
    if declared := getattr(hint, "__pydantic_fields__", None):
        return {
            name: _Field([*_aliases(it.validation_alias), name], it.annotation, _data(it.default))
            for name, it in declared.items()
        }
    if dataclasses.is_dataclass(hint) or hasattr(hint, "__required_keys__"):  # Or a TypedDict.
        with contextlib.suppress(NameError):  # pydantic may see names that we do not.
            hints = typing.get_type_hints(hint).items()
            return {
                name: _Field([name], it, _data(getattr(hint, name, None))) for name, it in hints
            }
    return {}


def _aliases(alias: object) -> list[str]:
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [choice for choice in choices if isinstance(choice, str)]


def _data(default: Any) -> Any:
    try:
        return ANY.to_data(default)
    except InvalidValue:  # It is a mark for having no default.
        return None
