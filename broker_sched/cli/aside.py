"""`broker-sched aside`."""

import click

from broker_sched.cli import options

_chosen = options.combine(
    click.argument("ids", nargs=-1),
    click.option("--all", "everything", is_flag=True, help="All of them."),
    options.as_json,
)


@click.group()
def aside() -> None:
    """List, retry and discard what the server has set aside."""


@aside.command("list")
@options.paging
def list_(limit: int, as_json: bool) -> None:
    """List the messages, jobs, runs and schedules that failed in the server, newest first."""
    from broker_sched.cli import output

    def show(entries: list[output.Data]) -> None:
        rows = [(entry["id"], output.short_time(entry["at"])) for entry in entries]
        output.table(("id", "since"), rows, [entry["cause"] for entry in entries])

    output.print_list(
        options.connect(), "aside.list", {}, limit=limit, as_json=as_json, show=show, noun="entries"
    )


@aside.command()
@_chosen
def retry(ids: tuple[str, ...], everything: bool, as_json: bool) -> None:
    """Try entries again, once their cause is mended. Quote each id: it has a space."""
    _change("aside.retry", "Tried again", ids, everything=everything, as_json=as_json)


@aside.command()
@_chosen
def discard(ids: tuple[str, ...], everything: bool, as_json: bool) -> None:
    """Give entries up: a message is deleted, and a job or run is cancelled."""
    _change("aside.discard", "Discarded", ids, everything=everything, as_json=as_json)


def _change(op: str, done: str, ids: tuple[str, ...], *, everything: bool, as_json: bool) -> None:
    from broker_sched.cli import output

    if bool(ids) == everything:
        raise click.UsageError("give ids or --all")
    params = {"ids": list(ids)} if ids else {"all": True}
    answer = options.connect().request(op, params, timeout=options.BULK_TIMEOUT)
    output.print_answer(answer, as_json=as_json, text=f"{done}: {answer['count']:,}.")
    if missed := max(len(set(ids)) - answer["count"], 0):
        raise click.ClickException(
            f"{missed} of the ids failed again or are unknown: see `aside list`"
        )
