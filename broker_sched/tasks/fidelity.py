"""Has an argument arrive as it was sent, or says what it would lose.

Rather than know every way in which JSON can change a value, it converts the value back as a worker
would, and compares.
"""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Iterator, Mapping
from datetime import datetime, time
from typing import Any, Literal, NamedTuple, get_origin

from pydantic import BaseModel, RootModel

from broker_sched.model.errors import LossyValueWarning
from broker_sched.tasks.values import (
    ANY,
    InvalidValue,
    ValueAdapter,
    is_lazy_text,
    is_record,
    read_back,
)

_SCALARS = (str, int, float, bool, type(None))
_PACKAGE = __name__.partition(".")[0]
_CHANGED = "arrives changed, as when a validator runs on it again or its field is excluded"
_HINT = ": give it a hint that says what it is"


class Loss(NamedTuple):
    """The first difference between what is sent and what arrives. It never quotes a value."""

    what: str
    path: tuple[object, ...] = ()


def closest_data(
    adapter: ValueAdapter, value: Any, *, keep_unset: bool = False
) -> tuple[Any, Loss | None]:
    """The JSON data that brings the value over best, and what it loses even so."""
    checked = adapter.check(value)
    dropped = _dropped_keys(value, checked)
    try:
        unset = {} if adapter.is_any or keep_unset else _unset_fields(checked)
    except RecursionError:  # It refers to itself. If that part is to travel, writing says so.
        unset = {}
    data = read_back(adapter.write(checked, exclude=unset))
    if not adapter.has_union and _equal(data, value) and _equal(data, checked):
        return data, dropped
    arrived = _arrival(adapter, data)
    if (loss := _loss(checked, arrived)) is None:
        return data, dropped
    # A validator that changes its input, such as one that hashes, must run only in the worker.
    if _can_travel_unchecked(adapter, value, checked):
        return ANY.to_data(value), dropped
    if unset:
        whole = read_back(adapter.write(checked))
        arrived_whole = _arrival(adapter, whole)
        is_taken = not isinstance(arrived_whole, Loss)
        if is_taken and _loss(arrived_whole, arrived):  # It cannot do without those fields.
            loss = _loss(checked, arrived_whole) or Loss("has unset fields, which arrive as set")
            return whole, loss
    return data, loss


def warn(subject: str, loss: Loss) -> None:
    """Warns at the line of the user's code that submits."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        frame, level = frame.f_back, level + 1
    place = f", at {'.'.join(map(str, loss.path))}," if loss.path else ""
    warnings.warn(f"{subject}{place} {loss.what}", LossyValueWarning, stacklevel=level)


def _can_travel_unchecked(adapter: ValueAdapter, value: Any, checked: Any) -> bool:
    """Whether a worker makes of the value, written as it is, what its hint makes of it here."""
    try:
        if not _is_plain(value):
            return False
        data = ANY.to_data(value)
    except InvalidValue:
        return False
    loss = _loss(checked, _arrival(adapter, data))
    # A validator may give another result each time, as with a salt. Pure JSON loses nothing.
    return loss is None or (loss.what == _CHANGED and _difference(value, data) is None)


def _is_plain(value: Any) -> bool:
    """Whether it holds nothing that is validated already, or that a check uses up."""
    if is_record(value) or isinstance(value, Iterator):
        return False
    return all(_is_plain(part) for _, part in _parts(value))


# What may be left out


def _unset_fields(value: Any) -> dict[Any, Any]:
    """The fields of the models in a value that may be left out, as pydantic's `exclude`."""
    if isinstance(value, RootModel):
        return _unset_fields(value.root)
    found: dict[Any, Any] = {}
    defaults = _defaults_of(type(value)) if isinstance(value, BaseModel) else {}
    for key, part in _parts(value):
        if _is_excluded(value, key):
            continue
        is_unset = key in defaults and key not in value.model_fields_set
        if is_unset and _difference(part, defaults[key]) is None:
            found[key] = True
        elif type(part) not in _SCALARS and (nested := _unset_fields(part)):
            found[key] = nested
    return found


@functools.lru_cache(maxsize=1024)
def _defaults_of(model: type[BaseModel]) -> dict[str, Any]:
    """The defaults that a worker would supply just as they are here."""
    defaults = {}
    for name, field in model.model_fields.items():
        if field.is_required() or get_origin(field.annotation) is Literal:
            continue  # A literal may be what tells the models of a union apart.
        if (factory := field.default_factory) is None:
            defaults[name] = field.default
        elif factory in (list, dict, set, tuple):
            defaults[name] = factory()  # Another may give a new id.
    return defaults


def _is_excluded(value: Any, key: Any) -> bool:
    field = value.__pydantic_fields__.get(key) if isinstance(value, BaseModel) else None
    return field is not None and bool(field.exclude)


# What is lost


def _arrival(adapter: ValueAdapter, data: Any) -> Any:
    """The value that a worker makes of the data, or a `Loss` if it refuses them."""
    try:
        return adapter.load(data)
    except InvalidValue as invalid:
        return Loss(f"does not fit its hint once it is JSON, so the job will fail ({invalid})")
    except Exception as error:
        return Loss(f"makes a validator raise {type(error).__name__} once it is JSON")


def _loss(sent: Any, arrived: Any) -> Loss | None:
    return arrived if isinstance(arrived, Loss) else _difference(sent, arrived)


def _difference(sent: Any, arrived: Any) -> Loss | None:
    if type(sent) is type(arrived) and _is_flat(sent) and _equal(sent, arrived):
        return None
    has_fields = is_record(sent)
    if has_fields and _class_of(sent) is not _class_of(arrived):
        return _arrives_as(sent, arrived)
    if not (has_fields or isinstance(sent, Mapping | list | tuple)):
        return _difference_of_leaves(sent, arrived)
    if not (
        has_fields or isinstance(arrived, Mapping if isinstance(sent, Mapping) else list | tuple)
    ):
        return _arrives_as(sent, arrived)
    theirs = dict(_parts(arrived))
    for key, part in _parts(sent):
        if key not in theirs:
            if isinstance(sent, Mapping) and not isinstance(key, str):
                return Loss(f"has keys of type {type(key).__name__}, which arrive as text{_HINT}")
            return Loss("is left out", (_label(sent, key),))
        if (loss := _difference(part, theirs.pop(key))) is not None:
            loss = Loss(_CHANGED) if _is_excluded(sent, key) else loss
            return loss._replace(path=(_label(sent, key), *loss.path))
    return Loss(_CHANGED) if theirs else None


def _is_flat(value: Any) -> bool:
    """Whether `==` sees all of it. A record's may go by an id alone, also inside a list."""
    parts = value.values() if type(value) is dict else value if type(value) is list else (value,)
    return set(map(type, parts)).issubset(_SCALARS)


def _class_of(value: Any) -> Any:
    """`Box[int]` counts as `Box`."""
    return getattr(value, "__pydantic_generic_metadata__", {}).get("origin") or type(value)


def _difference_of_leaves(sent: Any, arrived: Any) -> Loss | None:
    # Writing has used an iterator up.
    if isinstance(sent, Iterator) or _equal(sent, arrived) or is_lazy_text(sent):
        return None
    if isinstance(sent, datetime | time) and isinstance(arrived, datetime | time):
        # In a repeated hour, equal instants in different kinds of zone compare as unequal.
        return None if sent.isoformat() == arrived.isoformat() else Loss("arrives as another time")
    if type(sent) is not type(arrived):
        return _arrives_as(sent, arrived)
    is_nan = not _equal(sent, sent)
    has_no_equality = all("__eq__" not in vars(kind) for kind in type(sent).__mro__[:-1])
    if is_nan or has_no_equality or repr(sent) == repr(arrived):
        return None
    return Loss(_CHANGED)


def _arrives_as(sent: Any, arrived: Any) -> Loss:
    was, becomes = type(sent).__name__, type(arrived).__name__
    if isinstance(sent, type(arrived)):
        return Loss(f"is a {was}, but arrives as its base {becomes}, without its own fields{_HINT}")
    return Loss(f"is of type {was}, but arrives as {becomes}{_HINT}")


def _dropped_keys(given: Any, checked: Any) -> Loss | None:
    """Finds a dict with entries that its hint, such as a model, has no place for."""
    if given is checked or not isinstance(given, Mapping | list | tuple):
        return None
    kept = dict(_parts(checked))
    count = len(checked.model_fields_set) if isinstance(checked, BaseModel) else len(kept)
    has_fields = isinstance(checked, Mapping) or is_record(checked)
    if isinstance(given, Mapping) and has_fields and not isinstance(checked, RootModel):
        is_short = len(given) > count or dataclasses.is_dataclass(checked)
        if is_short and (unknown := [key for key in given if key not in kept]):
            return Loss("is left out, since the hint has no such field", (unknown[0],))
    for key, part in _parts(given):
        if type(part) not in _SCALARS and (loss := _dropped_keys(part, kept.get(key, part))):
            return loss._replace(path=(_label(given, key), *loss.path))
    return None


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    """The fields, entries or items of a value, each with its name, key or index."""
    if isinstance(value, BaseModel):
        yield from ((n, v) for n, v in vars(value).items() if n in value.__pydantic_fields__)
        yield from (value.model_extra or {}).items()
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif dataclasses.is_dataclass(value):
        yield from ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))


def _label(container: Any, key: object) -> object:
    """Indexes and keys are left out of a path: they may be data, and would repeat the warning."""
    return "*" if isinstance(container, Mapping | list | tuple) else key


def _equal(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except Exception:  # An array has no single answer.
        return False
