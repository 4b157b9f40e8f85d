"""The retry ladder: any delay, as a sum of fixed waits in the broker.

Messages expire only at the head of a queue, so each level has one TTL, twice that of the level
below. A message waits in the levels whose bit is set in its delay and bypasses the others.
"""

import math
from typing import Any

from broker_sched.amqp import topology
from broker_sched.amqp.topology import Binding, Declaration, Exchange, Names, Queue
from broker_sched.model.retry import LADDER_LEVELS, LADDER_STEP_MS
from broker_sched.protocol.headers import PREFIX


def _header(level: int) -> str:
    return f"{PREFIX}wait-{level}"


def levels(names: Names) -> list[Declaration]:
    declarations: list[Declaration] = []
    for level in range(LADDER_LEVELS):
        name = names.retry(level)
        below = names.retry(level - 1) if level else names.route
        arguments = {
            "x-queue-type": "quorum",
            "x-message-ttl": LADDER_STEP_MS << level,
            "x-dead-letter-exchange": below,
            **topology.LOSSLESS_DEAD_LETTERING,
        }
        declarations += [
            Queue(name, arguments),
            Exchange(name, "headers", {"alternate-exchange": below}),
            Binding(name, name, arguments={"x-match": "all", _header(level): True}),
        ]
    return declarations


def entry(names: Names, seconds: float) -> tuple[str, dict[str, Any]]:
    """Returns the exchange and the headers that make a message wait at least this long."""
    steps = math.ceil(round(seconds * 1000 / LADDER_STEP_MS, 6))
    if steps == 0:
        return names.route, {}
    top = steps.bit_length() - 1
    set_bits = [level for level in range(top + 1) if steps & (1 << level)]
    return names.retry(top), {_header(level): True for level in set_bits}
