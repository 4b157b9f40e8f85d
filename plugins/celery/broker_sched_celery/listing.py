"""Reads the server's whole list of jobs, which comes in pages."""

from collections.abc import Iterable, Iterator
from typing import Any

from broker_sched import Client


def jobs_in(client: Client, states: Iterable[str], **wanted: Any) -> Iterator[dict[str, Any]]:
    """The jobs in these states that match the filter. A page may be empty and not be the last."""
    for state in states:
        params = {"state": state, "limit": 1000, **wanted}
        page = client.request("jobs.list", params)
        yield from page["jobs"]
        while page["cursor"] is not None:
            page = client.request("jobs.list", params | {"cursor": page["cursor"]})
            yield from page["jobs"]
