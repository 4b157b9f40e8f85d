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
        return output.print_json(found) if as_json else click.echo("No workers.")
    rows = [
        (
            *(w["name"], w["state"], f"{w['busy']}/{w['slots']}", w["version"]),
            *(output.short_time(w["started_at"]), output.short_time(w["seen_at"])),
            ", ".join(w["queues"]),
        )
        for w in found
    ]
    notes = [w["running"] and f"running {', '.join(w['running'])}" for w in found]
    header = ("worker", "state", "busy", "version", "started", "seen", "queues")
    return output.table(header, rows, notes)
