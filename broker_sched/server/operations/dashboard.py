"""What only the dashboard needs. These are no public operations, so they may change."""

import asyncio
import contextlib

from broker_sched.model.outline import Outline
from broker_sched.server.operations.context import Context
from broker_sched.store.database import StoreUnavailable
from broker_sched.store.queries import run_outline, tickets

_OUTCOME_SECONDS = 30


async def outline(context: Context, run_id: str) -> Outline:
    return await context.database.read(run_outline.read, run_id)


async def spend_ticket(context: Context, ticket: str, seconds: float) -> bool:
    """Returns False if it was spent before, on any server."""
    return await context.database.write(tickets.spend, ticket, seconds)


async def is_spent(context: Context, ticket: str) -> bool:
    return await context.database.read(tickets.find, ticket) is not None


async def settle_ticket(context: Context, ticket: str, outcome: bytes | None) -> None:
    """Keeps what a ticket was spent on. With no outcome, the ticket can be spent again."""
    with contextlib.suppress(StoreUnavailable):  # A repeat then hears that the outcome is unknown.
        if outcome is None:
            await context.database.write(tickets.give_back, ticket)
        else:
            await context.database.write(tickets.note_outcome, ticket, outcome)


async def outcome_of_ticket(context: Context, ticket: str) -> bytes | None:
    """Waits a while for whoever has spent the ticket to settle it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_OUTCOME_SECONDS):
            while row := await context.database.read(tickets.find, ticket):
                if row.outcome is not None:
                    return bytes(row.outcome)
                await asyncio.sleep(0.05)
    return None
