"""JSON with our limits, and errors that name the cause without echoing the data."""

import codecs
import re
from typing import Any, Generic, TypeVar

import msgspec

from broker_sched.model.errors import InvalidJob, nearest
from broker_sched.model.states import Reason
from broker_sched.model.times import read_duration

MAX_NESTING = 64

T = TypeVar("T")

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode

_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*?)`( - at `.*`)?", re.DOTALL)
_DURATIONS = ("delay", "timeout", "every", "after_each")
_DURATION_FIELD = re.compile(rf"\.({'|'.join(_DURATIONS)})`$")


def without_bom(data: bytes) -> bytes:
    return data.removeprefix(codecs.BOM_UTF8)


def check_limits(data: bytes, what: str, max_size: int) -> None:
    """Refuses JSON that is too large or nests too deep. `what` names it in the error."""
    if len(data) > max_size:
        raise InvalidJob(
            f"the {what} is {len(data):,} bytes, over the limit of {max_size:,}", Reason.TOO_LARGE
        )
    # Counting brackets clears nearly every document without parsing it.
    if data.count(b"[") + data.count(b"{") > MAX_NESTING and _too_deep(data):
        raise InvalidJob(f"the {what} nests deeper than {MAX_NESTING} levels", Reason.TOO_LARGE)


def _too_deep(data: bytes) -> bool:
    try:
        level: list[Any] = [decode(data)]
    except RecursionError:
        return True
    except ValueError:
        return False  # It is no JSON, and `Reader` will say so.
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            if type(node) in (list, dict)
            for child in (node.values() if type(node) is dict else node)
            if type(child) in (list, dict)
        ]
    return bool(level)


class Reader(Generic[T]):
    """Reads and checks one kind of JSON document that may come from anywhere."""

    def __init__(self, struct: type[T], what: str, *parts: type) -> None:
        """`what` names the document in errors. `parts` are the structs nested in it.

        A misspelt field of any of them gets a hint at the right name.
        """
        self._decode = msgspec.json.Decoder(struct).decode
        self._fields = {
            f for part in (struct, *parts) for f in getattr(part, "__struct_fields__", ())
        }
        self._own_fields = set(getattr(struct, "__struct_fields__", self._fields))
        self._what = what

    def read(self, data: bytes, max_size: int, what: str | None = None) -> T:
        data, what = without_bom(data), what or self._what
        check_limits(data, what, max_size)
        try:
            return self._decode(data)
        except msgspec.ValidationError as error:
            if _is_text_for_duration(error) and (rewritten := _with_seconds(data)):
                return self.read(rewritten, max_size + len(rewritten), what)
            raise InvalidJob(f"the {what} is invalid: {self._explain(error)}") from None
        except (ValueError, RecursionError) as error:
            cause = "it is empty" if not data.strip() else str(error)
            if place := re.search(r"\(byte (\d+)\)$", cause):
                line = data.count(b"\n", 0, int(place[1])) + 1
                cause = f"{cause.removeprefix('JSON is malformed: ')[:-1]}, line {line})"
            raise InvalidJob(f"the {what} is not UTF-8 JSON: {cause}", Reason.UNREADABLE) from None

    def _explain(self, error: msgspec.ValidationError) -> str:
        if unknown := _UNKNOWN_FIELD.fullmatch(str(error)):
            name = unknown[1][:100]
            known = self._fields if unknown[2] else self._own_fields
            return f"unknown field {name!r}{unknown[2] or ''}{nearest(name, known - {name})}"
        if str(error).endswith("priority`"):
            return "priority must be 1 to 10, low, medium, high or critical"
        if _is_text_for_duration(error):
            return f"{error}: a duration is a number of seconds"
        return str(error)[:500]


def _is_text_for_duration(error: msgspec.ValidationError) -> bool:
    return "got `str`" in str(error) and _DURATION_FIELD.search(str(error)) is not None


def _with_seconds(data: bytes) -> bytes | None:
    """A workflow or schedule, which people write, with seconds for its durations like "5m".

    Returns None if it has none. A job by itself is left alone, since workers read its very bytes.
    """
    try:
        document = decode(data)
    except (ValueError, RecursionError):
        return None
    is_changed = False
    pending = [] if "task" in document else [document]
    while pending:
        if isinstance(part := pending.pop(), dict):
            for field in _DURATIONS:
                if isinstance(text := part.get(field), str):
                    try:
                        part[field], is_changed = read_duration(text), True
                    except ValueError as error:
                        raise InvalidJob(f"{field} is {text[:40]!r}, but {error}") from None
            steps, schedules = part.get("steps"), part.get("schedules")
            pending += [part.get("job"), part.get("workflow")]
            pending += steps.values() if isinstance(steps, dict) else ()
            pending += schedules if isinstance(schedules, list) else ()
    return encode(document) if is_changed else None
