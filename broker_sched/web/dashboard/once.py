"""Carries a form out once, however often and to whichever servers it is sent.

Each page has a random ticket in its forms. A repeat gets the outcome of the first.
"""

import hashlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec
from fastapi import Request, Response
from starlette.datastructures import QueryParams

from broker_sched.model import codec
from broker_sched.model.errors import RequestFailed
from broker_sched.server.operations import dashboard
from broker_sched.web.bridge import bridge_of, refuse_if_read_only
from broker_sched.web.dashboard.rendering import redirect

_KEPT_SECONDS = 86_400
_UNKNOWN = "That was sent before, and has not reported success. Look before you try it again."


class Done(NamedTuple):
    target: str
    notice: str


def ticket_of(op: str, form: QueryParams) -> str:
    """It is the same for a question and its answer, which has only a `selection` more."""
    if "ticket" not in form:
        raise RequestFailed("that form is from an older version: load its page again")
    fields = sorted(item for item in form.multi_items() if item[0] != "selection")
    return hashlib.blake2b(codec.encode([op, fields]), digest_size=16).hexdigest()


async def once(
    request: Request, op: str, form: QueryParams, act: Callable[[], Awaitable[Done]]
) -> Response:
    """If `act` is refused, the form may be sent again. After an outage it may have acted."""
    refuse_if_read_only(request)
    run, ticket = bridge_of(request).run, ticket_of(op, form)
    unknown = Done(form.get("next", "/"), _UNKNOWN)
    if await run(dashboard.spend_ticket, ticket, _KEPT_SECONDS):
        try:
            done = await act()
        except RequestFailed as error:
            outcome = codec.encode(unknown) if error.code == "unavailable" else None
            await run(dashboard.settle_ticket, ticket, outcome)
            raise
        await run(dashboard.settle_ticket, ticket, codec.encode(done))
    elif outcome := await run(dashboard.outcome_of_ticket, ticket):
        done = msgspec.json.decode(outcome, type=Done)
    else:
        done = unknown
    return redirect(request, *done)
