"""`broker-sched dead`."""

import sys
from collections.abc import Callable
from typing import Any

import click

from broker_sched.cli import jobs, options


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


def _changes(command: Callable[..., None]) -> click.Command:
    for option in (
        options.as_json,
        click.option("-y", "--yes", is_flag=True, help="Do not ask before using a filter."),
        click.option("--all", "everything", is_flag=True, help="Every dead letter."),
        options.filters,
        click.argument("ids", nargs=-1),
    ):
        command = option(command)
    return dead.command()(command)


@_changes
def replay(**arguments: Any) -> None:
    """Run dead letters again, by id or filter.

    Each keeps its id and gets all its retries anew.
    """
    _change("replay", "Replayed", **arguments)


@_changes
def purge(**arguments: Any) -> None:
    """Delete dead letters for good, by id or filter."""
    _change("purge", "Purged", **arguments)


def _change(
    verb: str, done: str, everything: bool, yes: bool, as_json: bool, **wanted: Any
) -> None:
    from broker_sched.cli import output

    if not (params := options.given(wanted)) and not everything:
        raise click.UsageError("give ids, a filter such as --task, or --all")
    client, op, ids = options.connect(), f"dead.{verb}", set(wanted["ids"])
    params["all"] = everything
    # Counting first also shows, without a long wait, whether a server is there.
    count = client.request(op, params | {"dry_run": True})["count"]
    if count and not (yes or ids):
        if not sys.stdin.isatty():
            raise click.UsageError(f"this would {verb} {_letters(count)}: add --yes to confirm")
        click.confirm(f"{verb.title()} {_letters(count)}?", abort=True, err=True)
    if count:
        count = client.request(op, params, timeout=options.BULK_TIMEOUT)["count"]
    if as_json:
        output.print_json({"count": count})
    else:
        click.echo(f"{done} {_letters(count)}.")
    if count < len(ids):
        raise click.ClickException(
            f"{len(ids) - count} of the given ids matched no dead letter: see `jobs show ID`"
        )


def _letters(count: int) -> str:
    return f"{count:,} dead letter{'' if count == 1 else 's'}"
