"""Limits that hold across all workers."""

import hashlib
import re
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from broker_sched.model.errors import ConfigError

MOST_PERMITS = 100_000

_RATE = re.compile(
    r"(\d+) ?(?:/|per) ?(\d+(?:\.\d+)?)? ?(ms|s|sec|second|m|min|minute|h|hour|d|day)s?"
)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class Permit(msgspec.Struct, array_like=True, gc=False):
    """One of the `count` permits of the limit `key`.

    A permit with a period frees that long after its job started, and any other when the job ends.
    """

    key: Annotated[str, Meta(max_length=200)]
    count: Annotated[int, Meta(ge=1, le=MOST_PERMITS)]
    period: Annotated[float, Meta(gt=0, le=1e9)] | None = None


CONCURRENCY, RATE = "concurrency", "rate"


def name_in(limit_key: str) -> str:
    """A key is a kind, a name and perhaps the hash of a value. Other clients may write any text."""
    words = limit_key.split(" ")
    return words[1] if len(words) > 1 and words[0] in (CONCURRENCY, RATE) else limit_key


def as_changed(permit: Permit, change: "Limit | None") -> Permit:
    """The permit with the count and the period that an operator has set, if any."""
    kind = permit.key.partition(" ")[0]
    for changed in permits_of(change, None) if change else ():
        if changed.key.startswith(f"{kind} "):
            return Permit(permit.key, changed.count, changed.period)
    return permit


read_permits = msgspec.json.Decoder(Annotated[list[Permit], Meta(max_length=100)]).decode


@dataclass(frozen=True)
class Limit:
    """At most `rate` starts, like "10/s", or `concurrency` running jobs, or both.

    Tasks that give the same name share it. `per` names a parameter, or a path into one or into
    `meta`, like "order.tenant" or "meta.tenant". Each value there has a limit of its own.
    """

    name: str
    _: KW_ONLY
    rate: str | None = None
    concurrency: int | None = None
    per: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.:-]{1,100}", self.name):
            raise ConfigError(
                f"a limit's name is 1 to 100 letters, digits or '_.:-': {self.name!r}"
            )
        if not isinstance(self.per, str | None):
            raise ConfigError(
                f'limit {self.name!r}: per is one parameter or path, like per="customer", not '
                f"a {type(self.per).__name__}. To combine or compute values, pass the result as "
                "an argument of its own"
            )
        if self.rate is None and self.concurrency is None:
            raise ConfigError(f"limit {self.name!r} needs a rate or a concurrency")
        for permit in permits_of(self, None):
            if type(permit.count) is not int or not 1 <= permit.count <= MOST_PERMITS:
                raise ConfigError(
                    f"limit {self.name!r} must allow 1 to {MOST_PERMITS:,} jobs, "
                    f"not {permit.count!r}"
                )


def permits_of(limit: Limit, value: Any) -> list[Permit]:
    """The permits that a job needs under a limit: one for its concurrency, one for its rate.

    `value` is what the job has at `per`. It is hashed, since it may be long or secret.
    """
    suffix = ""
    if limit.per is not None:
        text = (
            value if isinstance(value, str) else msgspec.json.encode(value, order="sorted").decode()
        )
        suffix = " " + hashlib.sha256(text.encode()).hexdigest()[:32]
    found = []
    if limit.concurrency is not None:
        found.append(Permit(f"{CONCURRENCY} {limit.name}{suffix}", limit.concurrency))
    if limit.rate is not None:
        found.append(Permit(f"{RATE} {limit.name}{suffix}", *_read_rate(limit)))
    return found


def _read_rate(limit: Limit) -> tuple[int, float]:
    if match := _RATE.fullmatch(" ".join(str(limit.rate).lower().split())):
        period = float(match[2] or 1) * (0.001 if match[3] == "ms" else _SECONDS[match[3][0]])
        if 0 < period <= 1e9:
            return int(match[1]), period
    raise ConfigError(
        f"limit {limit.name!r}: a rate is like '10/s', '100/m' or '1/30s', not {limit.rate!r}"
    )
