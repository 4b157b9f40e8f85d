"""The retry ladder: any delay, as a sum of fixed waits in the broker.

Messages expire only at the head of a queue, so each level has one TTL, twice that of the level
below. A message waits in the levels whose bit is set in its delay and bypasses the others.

On RabbitMQ 4.0 to 4.2 a quorum queue has two heads, for priorities up to 4 and above, and looks
only at the one whose turn it is. There each level has a second queue, the high lane, so that no
queue holds both kinds.
"""

import math
from collections.abc import Mapping
from typing import Any

from broker_sched.amqp import topology
from broker_sched.amqp.topology import Binding, Declaration, Exchange, Names, Queue
from broker_sched.model.retry import LADDER_LEVELS, LADDER_STEP_MS
from broker_sched.protocol.headers import PREFIX

HIGHEST_NORMAL_PRIORITY = 4


def needs_high_lane(version: tuple[int, ...]) -> bool:
    return (4, 0) <= version < (4, 3)


def levels(names: Names) -> list[Declaration]:
    declarations: list[Declaration] = []
    for level in range(LADDER_LEVELS):
        queue, binding = _lane(names, level, is_high=False)
        arguments = {"alternate-exchange": _below(names, level)}
        declarations += [queue, Exchange(names.retry(level), "headers", arguments), binding]
    return declarations


def high_lane(names: Names) -> list[Declaration]:
    """The second queue of each level. It shares the level's exchange."""
    return [item for level in range(LADDER_LEVELS) for item in _lane(names, level, is_high=True)]


def entry(names: Names, seconds: float, *, is_high: bool = False) -> tuple[str, dict[str, Any]]:
    """Returns the exchange and the headers that make a message wait at least this long."""
    steps = math.ceil(round(seconds * 1000 / LADDER_STEP_MS, 6))
    if steps == 0:
        return names.route, {}
    top = steps.bit_length() - 1
    set_bits = [level for level in range(top + 1) if steps & (1 << level)]
    return names.retry(top), {_header(level, is_high): True for level in set_bits}


def intended_wait(headers: Mapping[Any, Any]) -> float:
    """The seconds that a message with these headers was to spend in the ladder."""
    waited_in = (
        level
        for level in range(LADDER_LEVELS)
        if _header(level, False) in headers or _header(level, True) in headers
    )
    return sum(LADDER_STEP_MS << level for level in waited_in) / 1000


def _lane(names: Names, level: int, *, is_high: bool) -> tuple[Queue, Binding]:
    exchange = names.retry(level)
    queue = f"{exchange}.high" if is_high else exchange
    arguments = {
        "x-queue-type": "quorum",
        "x-message-ttl": LADDER_STEP_MS << level,
        "x-dead-letter-exchange": _below(names, level),
        **topology.LOSSLESS_DEAD_LETTERING,
    }
    match = {"x-match": "all", _header(level, is_high): True}
    return Queue(queue, arguments), Binding(exchange, queue, arguments=match)


def _below(names: Names, level: int) -> str:
    return names.retry(level - 1) if level else names.route


def _header(level: int, is_high: bool) -> str:
    return f"{PREFIX}wait-{'high-' if is_high else ''}{level}"
