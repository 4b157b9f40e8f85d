"""Decides whether a message's arguments can be its job's own, which the dashboard shows."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

JSON = "application/json"
HIDDEN = {"celery_arguments": "hidden"}
"""The `kwargs` of other jobs. A native task that took over the name refuses them."""

_DEEPEST = 50
"""Well within the nesting that a job or a result may have."""
_DEEPEST_IN_REPR = 3
_LONGEST_WHOLE_REPR = 1000
_CUT_AT_DEPTH = ("{...}", "[...]", "(...)", "(...,)")
_NUMBER = re.compile(r"-?\d[\d.e+-]*")

_read_body = msgspec.json.Decoder(tuple[list[Any], dict[str, Any], msgspec.Raw]).decode


class Parts(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]
    embed: str
    """The rest of the canvas, as JSON."""


def split(body: bytes, content_type: object, headers: Mapping[Any, Any]) -> Parts | None:
    """Takes a body apart, unless it is no plain JSON or its sender has hidden the arguments."""
    if content_type != JSON or headers.get("compression"):
        return None
    try:
        args, kwargs, embed = _read_body(body)
        parts = Parts(args, kwargs, bytes(embed).decode())
    except (ValueError, RecursionError):
        return None
    if is_too_deep([args, kwargs], body):
        return None
    for values, name in ((args, "argsrepr"), (kwargs, "kwargsrepr")):
        if values and _hides(headers.get(name), values):
            return None
    return parts


def is_too_deep(value: Any, encoded: bytes) -> bool:
    if encoded.count(b"[") + encoded.count(b"{") <= _DEEPEST:
        return False
    level = [value]
    for _ in range(_DEEPEST):
        level = [child for node in level for child in _children(node)]
    return bool(level)


def _hides(shown: object, values: Any) -> bool:
    """Whether an `argsrepr` leaves out something that Celery's own would show.

    That is how a Celery program keeps a secret out of logs and monitors.
    """
    if not isinstance(shown, str):
        return False
    if len(shown) > _LONGEST_WHOLE_REPR and shown.rstrip("'\")]},: ").endswith("..."):
        return False  # Celery has cut it short.
    return not _is_in(values, shown, set(_NUMBER.findall(shown)), _DEEPEST_IN_REPR)


def _is_in(value: Any, shown: str, numbers: set[str], depth: int) -> bool:
    if type(value) is str:
        return f"'{_escaped(value)}'" in shown
    if type(value) in (int, float):
        return str(value) in numbers
    if type(value) is dict and "__type__" in value:  # Such as a date, whose repr names its type.
        return str(value["__type__"]).lower() in shown.lower()
    if depth <= 0 and any(cut in shown for cut in _CUT_AT_DEPTH):
        return True
    if type(value) is dict and not all(_escaped(key) in shown for key in value):
        return False
    return all(_is_in(child, shown, numbers, depth - 1) for child in _children(value))


def _escaped(text: str) -> str:
    return text.replace("'", "\\'")


def _children(node: Any) -> Any:
    return node.values() if type(node) is dict else node if type(node) is list else ()
