"""`broker-sched dead`."""

from typing import Any

import click

from broker_sched.cli import bulk, jobs, options

_REPLAY = bulk.Change(
    "dead.replay",
    verb="replay",
    past_tense="Replayed",
    noun="dead letter",
    applies_to="dead letter",
)
_PURGE = bulk.Change(
    "dead.purge", verb="purge", past_tense="Purged", noun="dead letter", applies_to="dead letter"
)


@click.group()
def dead() -> None:
    """List, replay and purge dead letters."""


@dead.command("list")
@click.argument("ids", nargs=-1)
@options.filters
@options.paging
def list_(limit: int, as_json: bool, **filters: Any) -> None:
    """List dead letters, newest first."""
    from broker_sched.cli import job_views, output

    output.print_list(
        options.connect(),
        "dead.list",
        options.without_unset(filters),
        limit=limit,
        as_json=as_json,
        show=job_views.show_jobs,
        noun="dead letters",
    )


dead.add_command(jobs.show)


@dead.command()
@options.as_json
def groups(as_json: bool) -> None:
    """Count dead letters by task and error, the largest group first."""
    from broker_sched.cli import output

    found = options.connect().request("dead.groups")["groups"]
    if as_json or not found:
        output.print_answer(found, as_json=as_json, text="No dead letters.")
        return
    header = ("count", "task", "error type", "reason", "latest", "its id")
    rows = [
        (
            f"{group['count']:,}",
            group["task"],
            group["error_type"],
            group["reason"],
            output.short_time(group["last_at"]),
            group["example_id"],
        )
        for group in found
    ]
    output.table(header, rows, [group["example_message"] for group in found])


@dead.command()
@bulk.arguments
def replay(**arguments: Any) -> None:
    """Run dead letters again, by id or filter.

    Each keeps its id and gets all its retries anew.
    """
    bulk.apply(_REPLAY, **arguments)


@dead.command()
@bulk.arguments
def purge(**arguments: Any) -> None:
    """Delete dead letters for good, by id or filter."""
    bulk.apply(_PURGE, **arguments)
