"""`broker-sched dead`."""

from typing import Any

import click

from broker_sched.cli import bulk, jobs, options

_LETTER = "dead letter"


@click.group()
def dead() -> None:
    """List, replay and purge dead letters."""


@dead.command("list")
@click.argument("ids", nargs=-1)
@options.filters
@options.paging
def list_(limit: int, as_json: bool, **wanted: Any) -> None:
    """List dead letters, newest first."""
    from broker_sched.cli import job_views, output

    client, params = options.connect(), options.given(wanted)
    output.listing(client, "dead.list", params, limit, as_json, job_views.show_jobs, "dead letters")


dead.add_command(jobs.show)


@dead.command()
@options.as_json
def groups(as_json: bool) -> None:
    """Count dead letters by task and error, the largest group first."""
    from broker_sched.cli import output

    found = options.connect().request("dead.groups")["groups"]
    if as_json or not found:
        return output.print_json(found) if as_json else click.echo("No dead letters.")
    rows = [
        (
            *(f"{g['count']:,}", g["task"], g["error_type"], g["reason"]),
            *(output.short_time(g["last_at"]), g["example_id"]),
        )
        for g in found
    ]
    header = ("count", "task", "error type", "reason", "latest", "its id")
    return output.table(header, rows, [group["example_message"] for group in found])


@dead.command()
@bulk.arguments
def replay(**arguments: Any) -> None:
    """Run dead letters again, by id or filter.

    Each keeps its id and gets all its retries anew.
    """
    bulk.apply(bulk.Change("dead.replay", "replay", "Replayed", _LETTER, _LETTER), **arguments)


@dead.command()
@bulk.arguments
def purge(**arguments: Any) -> None:
    """Delete dead letters for good, by id or filter."""
    bulk.apply(bulk.Change("dead.purge", "purge", "Purged", _LETTER, _LETTER), **arguments)
