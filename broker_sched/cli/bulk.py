"""Commands that change every job that matches a filter."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import click

from broker_sched.cli import options


class Change(NamedTuple):
    op: str
    verb: str
    done: str
    noun: str
    needs: str
    """What an id has to be."""
    params: Mapping[str, Any] = {}
    if_none: str = ""


arguments: Callable[[Any], Any] = options.together(
    click.argument("ids", nargs=-1),
    options.filters,
    click.option("--all", "everything", is_flag=True, help="All of them, with no filter."),
    click.option("-y", "--yes", is_flag=True, help="Do not ask before using a filter."),
    options.as_json,
)


def apply(change: Change, everything: bool, yes: bool, as_json: bool, **wanted: Any) -> None:
    from broker_sched.cli import output

    def some(count: int) -> str:
        return f"{count:,} {change.noun}{'' if count == 1 else 's'}"

    if not (params := options.given(wanted)) and not everything:
        raise click.UsageError("give ids, a filter such as --task, or --all")
    client, ids = options.connect(), set(wanted["ids"])
    params |= {"all": everything, **change.params}
    # Counting first also shows, without a long wait, whether a server is there.
    count = client.request(change.op, params | {"dry_run": True})["count"]
    if count and not (yes or ids):
        if not sys.stdin.isatty():
            raise click.UsageError(f"this would {change.verb} {some(count)}: add --yes to confirm")
        click.confirm(f"{change.verb.title()} {some(count)}?", abort=True, err=True)
    if count:
        count = client.request(change.op, params, timeout=options.BULK_TIMEOUT)["count"]
    if as_json:
        output.print_json({"count": count})
    else:
        click.echo(f"{change.done} {some(count)}.")
        if change.if_none and not count:
            click.echo(change.if_none, err=True)
    if count < len(ids):
        raise click.ClickException(
            f"{len(ids) - count} of the given ids matched no {change.needs}: see `jobs show ID`"
        )
