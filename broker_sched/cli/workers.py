"""`broker-sched workers`."""

import click

from broker_sched.cli import options


@click.group()
def workers() -> None:
    """List the workers of the fleet."""


@workers.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List worker processes. One that has missed three heartbeats is lost."""
    from broker_sched.cli import output

    found = options.connect().request("workers.list")["workers"]
    if as_json or not found:
        output.print_answer(found, as_json=as_json, text="No workers.")
        return
    header = ("worker", "state", "busy", "version", "started", "seen", "queues")
    rows = [
        (
            worker["name"],
            worker["state"],
            f"{worker['busy']}/{worker['slots']}",
            worker["version"],
            output.short_time(worker["started_at"]),
            output.short_time(worker["seen_at"]),
            ", ".join(worker["queues"]),
        )
        for worker in found
    ]
    notes = [f"running {', '.join(w['running'])}" if w["running"] else None for w in found]
    output.table(header, rows, notes)
