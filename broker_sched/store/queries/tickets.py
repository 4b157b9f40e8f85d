"""Tickets, each of which can be spent once on any server: a form's, and a login's."""

import time

from broker_sched.store.schema import spent_tickets
from broker_sched.store.sql import Connection, Row


def spend(connection: Connection, ticket: str, seconds: float) -> bool:
    """Marks a ticket as spent for this long. Returns False if it was already."""
    if find(connection, ticket) is not None:
        return False
    # If another server is faster, this fails, and the transaction starts over.
    connection.execute(spent_tickets.insert(), {"id": ticket, "kept_until": time.time() + seconds})
    return True


def find(connection: Connection, ticket: str) -> Row | None:
    return connection.execute(spent_tickets.select().where(spent_tickets.c.id == ticket)).first()


def note_outcome(connection: Connection, ticket: str, outcome: bytes) -> None:
    connection.execute(
        spent_tickets.update().where(spent_tickets.c.id == ticket), {"outcome": outcome}
    )


def give_back(connection: Connection, ticket: str) -> None:
    connection.execute(spent_tickets.delete().where(spent_tickets.c.id == ticket))


def remove_before(connection: Connection, when: float) -> None:
    connection.execute(spent_tickets.delete().where(spent_tickets.c.kept_until < when))
