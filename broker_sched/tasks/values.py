"""Values to and from JSON, following a type hint."""

from typing import Any

import msgspec
from pydantic import ConfigDict, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError

from broker_sched.model import codec

_CONFIG = ConfigDict(ser_json_inf_nan="strings", ser_json_bytes="base64", val_json_bytes="base64")
_ALREADY_JSON = (str, int, bool, type(None))
_HIDDEN = b'"**********"'


class InvalidValue(ValueError):
    """A value does not fit its hint. The message never quotes the value."""


class ValueAdapter:
    def __init__(self, hint: Any) -> None:
        self._is_any = hint is Any
        self._as_is: tuple[type, ...] = tuple(t for t in _ALREADY_JSON if hint in (t, Any))
        # In a list, because pydantic takes no config for a bare model or dataclass.
        self._adapter: TypeAdapter[list[Any]] = TypeAdapter(list[hint], config=_CONFIG)
        self._adapter.rebuild()

    def load(self, data: Any) -> Any:
        """The Python value for decoded JSON."""
        if self._is_any or type(data) in self._as_is:
            return data
        try:
            return self._adapter.validate_json(codec.encode([data]), by_alias=True, by_name=True)[0]
        except ValidationError as error:
            raise _invalid_value(error) from None

    def dump(self, value: Any) -> bytes:
        try:
            if type(value) in self._as_is:
                return codec.encode(value)
            values = [value] if self._is_any else self._adapter.validate_python([value])
            # By name: an alias for writing may not be one for reading, and the field would be lost.
            data = self._adapter.dump_json(values, by_alias=False, round_trip=True)
            if _HIDDEN in data:  # pydantic writes stars for a secret, and the task needs the value.
                plain = self._adapter.dump_python(values, by_alias=False, round_trip=True)
                data = ANY._adapter.dump_json(_revealed(plain))
        except ValidationError as error:
            raise _invalid_value(error) from None
        except (ValueError, RecursionError) as error:
            raise InvalidValue(f"it cannot be written as JSON ({error})") from None
        return data[1:-1]

    def to_data(self, value: Any) -> Any:
        """What `dump` writes, as decoded JSON."""
        return read_back(self.dump(value))


def read_back(data: bytes) -> Any:
    try:
        return codec.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidValue(f"it cannot be written as JSON ({error})") from None


ANY = ValueAdapter(Any)


def _revealed(value: Any) -> Any:
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return value.get_secret_value()
    if isinstance(value, dict):
        return {key: _revealed(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_revealed(item) for item in value]
    return value


def _invalid_value(error: ValidationError) -> InvalidValue:
    problems = []
    for problem in error.errors(include_url=False)[:3]:
        path = ".".join(map(str, problem["loc"][1:]))
        got = "" if problem["type"] == "missing" else f" (got {type(problem['input']).__name__})"
        problems.append(f"{path + ': ' if path else ''}{problem['msg']}{got}")
    return InvalidValue("; ".join(problems))
