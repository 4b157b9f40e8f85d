"""Values to and from JSON, following a type hint."""

import dataclasses
import enum
import sys
import types
import typing
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
from pydantic import (
    BaseModel,
    ConfigDict,
    Secret,
    SecretBytes,
    SecretStr,
    TypeAdapter,
    ValidationError,
)

from broker_sched.model import codec

_CONFIG = ConfigDict(ser_json_inf_nan="strings", ser_json_bytes="base64", val_json_bytes="base64")
_ALREADY_JSON = (str, int, bool, type(None))
_LEAVES = (float, bytes, UUID, Decimal, date, datetime, timedelta)
_HIDDEN = b'"**********"'


class InvalidValue(ValueError):
    """A value does not fit its hint. The message never quotes the value."""


class ValueAdapter:
    def __init__(self, hint: Any) -> None:
        self.hint = hint
        self.is_any = hint is Any
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        members = typing.get_args(hint) if is_union else (hint,)
        is_simple = all(member is Any or member in _ALREADY_JSON for member in members)
        self.as_is = tuple(t for t in _ALREADY_JSON if is_simple and {t, Any} & set(members))
        """The types whose values need no conversion."""
        named = [member for member in members if member is not type(None)]
        is_leaf = len(named) == 1 and (named[0] in _LEAVES or _is_plain_enum(named[0]))
        self.exact_types = (*self.as_is, *members) if is_leaf else self.as_is
        """The types whose values are sure to arrive as they are."""
        # In a list, because pydantic takes no config for a bare model or dataclass.
        self._adapter: TypeAdapter[list[Any]] = TypeAdapter(list[hint], config=_CONFIG)
        self._adapter.rebuild()
        self._checker = self._adapter
        schema = repr(self._adapter.core_schema)
        self.has_union = "'union'" in schema
        """Whether even plain JSON data may arrive as another type."""
        if "'bytes'" in schema:
            # pydantic would take text for base64 even where it comes from Python.
            self._checker = TypeAdapter(list[hint])
        # Our config would have a model's `Base64Bytes` encoded a second time.
        self._writer = self._adapter
        if "EncodedBytes" in schema and not _has_bytes_outside_models(self._adapter.core_schema):
            self._writer = TypeAdapter(list[hint], config=ConfigDict(ser_json_inf_nan="strings"))

    def load(self, data: Any) -> Any:
        """The Python value for decoded JSON."""
        if self.is_any or type(data) in self.as_is:
            return data
        try:
            return self._adapter.validate_json(codec.encode([data]), by_alias=True, by_name=True)[0]
        except ValidationError as error:
            raise _invalid_value(error) from None

    def dump(self, value: Any) -> bytes:
        if type(value) not in self.as_is:
            return self.write(self.check(value))
        try:
            return codec.encode(value)
        except ValueError as error:
            raise _not_json(error) from None

    def check(self, value: Any) -> Any:
        """The value as its hint converts it."""
        if self.is_any:
            return value
        try:
            return self._checker.validate_python([value])[0]
        except ValidationError as error:
            if (evaluated := _without_lazy_text(value)) is not value:
                return self.check(evaluated)
            raise _invalid_value(error) from None
        except (ValueError, RecursionError) as error:
            raise _not_json(error) from None

    def write(self, checked: Any, exclude: dict[Any, Any] | None = None) -> bytes:
        """Writes what `check` returned, without the fields in `exclude`."""
        # By name: an alias for writing may not be one for reading, and the field would be lost.
        options: dict[str, Any] = {"by_alias": False, "round_trip": True, "fallback": _lazy_text}
        if exclude:
            options["exclude"] = {0: exclude}
        try:
            data = self._writer.dump_json([checked], **options)
            if _HIDDEN in data:  # pydantic writes stars for a secret, and the task needs the value.
                del options["fallback"]
                plain = self._adapter.dump_python([checked], **options)
                data = ANY._adapter.dump_json(
                    replaced_leaves(plain, _revealed), fallback=_lazy_text
                )
        except ValidationError as error:
            raise _invalid_value(error) from None
        except (ValueError, RecursionError) as error:
            raise _not_json(error) from None
        return data[1:-1]

    def to_data(self, value: Any) -> Any:
        """What `dump` writes, as decoded JSON."""
        return read_back(self.dump(value))


def _has_bytes_outside_models(schema: Any) -> bool:
    if isinstance(schema, dict) and schema.get("type") != "model":
        return schema.get("type") == "bytes" or _has_bytes_outside_models(list(schema.values()))
    return isinstance(schema, list) and any(map(_has_bytes_outside_models, schema))


def _is_plain_enum(hint: Any) -> bool:
    """Whether JSON keeps its values, as it does not keep a tuple or a Decimal."""
    is_enum = isinstance(hint, enum.EnumType)
    return is_enum and all(type(member.value) in _ALREADY_JSON for member in hint)


def read_back(data: bytes) -> Any:
    try:
        return codec.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _not_json(error) from None


ANY = ValueAdapter(Any)


def is_record(value: object) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(value)


def is_lazy_text(value: object) -> bool:
    """Whether it is what Django's `gettext_lazy` or `reverse_lazy` returns."""
    django = sys.modules.get("django.utils.functional")
    return django is not None and isinstance(value, django.Promise)


def _lazy_text(value: object) -> str:
    if not is_lazy_text(value):
        raise ValueError(f"JSON has no form for {type(value).__name__}")
    return str(value)


def _without_lazy_text(value: Any) -> Any:
    """Returns the value itself if it holds no lazy text."""
    found = []

    def evaluate(leaf: Any) -> Any:
        if not is_lazy_text(leaf):
            return leaf
        found.append(leaf)
        return str(leaf)

    try:
        evaluated = replaced_leaves(value, evaluate)
    except RecursionError:
        return value
    return evaluated if found else value


def _revealed(leaf: Any) -> Any:
    return leaf.get_secret_value() if isinstance(leaf, Secret | SecretStr | SecretBytes) else leaf


def replaced_leaves(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts and lists, with `replace` applied to all else."""
    if isinstance(value, dict):
        return {key: replaced_leaves(item, replace) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [replaced_leaves(item, replace) for item in value]
    return replace(value)


def _not_json(error: Exception) -> InvalidValue:
    return InvalidValue(f"it cannot be written as JSON ({error})")


def _invalid_value(error: ValidationError) -> InvalidValue:
    problems = []
    for problem in error.errors(include_url=False)[:3]:
        path = ".".join(map(str, problem["loc"][1:]))
        got = "" if problem["type"] == "missing" else f" (got {type(problem['input']).__name__})"
        problems.append(f"{path + ': ' if path else ''}{problem['msg']}{got}")
    return InvalidValue("; ".join(problems))
