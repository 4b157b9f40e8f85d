"""Trouble with the broker, the store or the server, which every page names."""

from collections.abc import Iterator
from typing import NamedTuple

from fastapi import Request

from broker_sched.model.errors import RequestFailed
from broker_sched.model.masking import mask_text
from broker_sched.protocol.fleet import ServerStatus
from broker_sched.web.bridge import call
from broker_sched.web.dashboard.formatting import duration

_LAG_SECONDS = 5


class Trouble(NamedTuple):
    text: str
    makes_stale: bool = True
    """Whether the pages may be behind because of it."""
    place: str | None = None


async def look_for(request: Request) -> None:
    """Sets `request.state.troubles`."""
    try:
        server = await call(request, "server.get")
    except RequestFailed as error:
        request.state.troubles = [Trouble(f"The server cannot answer: {error}.")]
        return
    request.state.troubles = [each._replace(text=mask_text(each.text)) for each in troubles(server)]


def troubles(server: ServerStatus) -> Iterator[Trouble]:
    if not server.is_connected:
        yield Trouble(
            "The server has lost the broker. It hears of no job or worker until that is back."
        )
    elif server.broker_problem:
        yield Trouble(f"No job or heartbeat gets through: {server.broker_problem}.")
    if server.database_problem:
        yield Trouble(f"The database has failed: {server.database_problem}.")
    for stall in server.stalls:
        since = duration(stall.seconds)
        yield Trouble(
            f"The {stall.service} of {server.name} has stalled for {since}: {stall.cause}."
        )
    if server.tracker_lag > _LAG_SECONDS:
        yield Trouble(f"The records of jobs are {duration(server.tracker_lag)} behind.")
    if server.refusing:
        names = ", ".join(server.refusing[:5]) + (" and more" if server.refusing[5:] else "")
        yield Trouble(f"The broker refuses jobs for: {names}.", False, "/queues")
    if server.set_aside:
        yield Trouble(f"Set aside, and waiting for you: {server.set_aside:,}.", False, "/repairs")
