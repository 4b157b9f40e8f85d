"""Commands that change every job that matches a filter."""

import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import click

from broker_sched.cli import options
from broker_sched.model.caveats import caveats
from broker_sched.model.errors import RequestFailed

_REPLAYS = ("jobs.retry_many", "dead.replay")


class Change(NamedTuple):
    """An operation on many jobs, with the words for its question and its report."""

    op: str
    verb: str
    past_tense: str
    noun: str
    applies_to: str
    """The kind of job that the operation changes, for the error about ids that did not match."""
    params: Mapping[str, Any] = {}
    hint_if_none: str = ""
    can_select: bool = True
    """Whether the operation takes a `selection`, and can tell its `outcomes`."""


arguments: Callable[[Any], Any] = options.combine(
    click.argument("ids", nargs=-1),
    options.filters,
    click.option("--all", "everything", is_flag=True, help="All of them, with no filter."),
    click.option("-y", "--yes", is_flag=True, help="Do not ask before using a filter."),
    options.as_json,
)


def confirm(action: str) -> None:
    """Ends the command, unless somebody at a terminal agrees."""
    if not sys.stdin.isatty():
        raise click.UsageError(f"this would {action}: add --yes to confirm")
    click.confirm(f"{action.capitalize()}?", abort=True, err=True)


def apply(change: Change, *, everything: bool, yes: bool, as_json: bool, **filters: Any) -> None:
    """Counts the matching jobs, asks for confirmation if need be, and changes them."""
    from broker_sched.cli import output

    def counted(count: int) -> str:
        return f"{count:,} {change.noun}{'' if count == 1 else 's'}"

    params = options.without_unset(filters)
    if not params and not everything:
        raise click.UsageError("give ids, a filter such as --task, or --all")
    client = options.connect()
    ids = set(filters["ids"])
    params |= {"all": everything, **change.params}
    # Counting first also shows, without a long wait, whether a server is there.
    asks = not (yes or ids)
    if asks and not change.can_select:  # That at least leaves out what is submitted meanwhile.
        now = datetime.now(UTC)
        params["until"] = min(params.get("until", now), now)
    extras = {"outcomes": True} if change.can_select else {}
    question = {"dry_run": True} | ({"select": asks, **extras} if extras else {})
    try:
        answer = client.request(change.op, params | question)
    except RequestFailed as error:
        if "unknown field 'select'" not in str(error):
            raise
        answer, extras = client.request(change.op, params | {"dry_run": True}), {}  # It is of 0.1.
    count = matching = answer["count"]
    if count and asks:
        confirm(f"{change.verb} {counted(count)}")
    if "selection" in answer:  # More jobs may have come to match while the question was open.
        params["selection"] = answer["selection"]
    if count:
        answer = client.request(change.op, params | extras, timeout=options.BULK_TIMEOUT)
        count = answer["count"]
    if as_json:
        output.print_json({"count": count})
    else:
        click.echo(f"{change.past_tense} {counted(count)}.")
        if change.hint_if_none and not count:
            click.echo(change.hint_if_none, err=True)
    for sentence in caveats(answer.get("outcomes", {})):
        click.echo(sentence, err=True)
    if change.op in _REPLAYS and count < matching:
        if matching == len(ids) == 1:  # Asked for one job, a server says why it refuses.
            client.request("jobs.retry", {"id": min(ids)})
        click.echo(f"Left out {counted(matching - count)}: `jobs retry ID` says why.", err=True)
    if count < len(ids):
        unmatched = len(ids) - count
        raise click.ClickException(
            f"{unmatched} of the given ids matched no {change.applies_to}: see `jobs show ID`"
        )
