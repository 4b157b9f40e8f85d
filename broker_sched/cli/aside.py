"""`broker-sched aside`."""

from typing import Any

import click

from broker_sched.cli import bulk, options

_DISCARDED = "Discarded: {:,}."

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
    params = _params(ids, everything=everything)
    report = "Tried again: {:,}. What fails again goes back to `aside list`."
    if missed := _change("aside.retry", params, report, as_json=as_json):
        raise click.ClickException(
            f"{missed} of the ids failed again at once, or are not in `aside list`"
        )


@aside.command()
@_chosen
@click.option("-y", "--yes", is_flag=True, help="Do not ask before using --all.")
def discard(ids: tuple[str, ...], everything: bool, as_json: bool, yes: bool) -> None:
    """Give entries up: a message is deleted, and a job or run is cancelled."""
    params = _params(ids, everything=everything)
    if everything and not yes:
        _discard_what_is_there(as_json=as_json)
    elif missed := _change("aside.discard", params, _DISCARDED, as_json=as_json):
        raise click.ClickException(f"{missed} of the ids are not in `aside list`")


def _discard_what_is_there(*, as_json: bool) -> None:
    """Asks first, and leaves alone what is set aside while the question is open."""
    from broker_sched.cli import output
    from broker_sched.protocol.requests import MOST_IDS

    client = options.connect()
    pages = [client.request("aside.list", {"limit": MOST_IDS})]
    while cursor := pages[-1]["cursor"]:
        pages.append(client.request("aside.list", {"limit": MOST_IDS, "cursor": cursor}))
    chunks = [[entry["id"] for entry in page["entries"]] for page in pages if page["entries"]]
    if chunks:
        bulk.confirm(f"discard all that is set aside now ({sum(map(len, chunks)):,})")
    count = sum(
        client.request("aside.discard", {"ids": ids}, timeout=options.BULK_TIMEOUT)["count"]
        for ids in chunks
    )
    output.print_answer({"count": count}, as_json=as_json, text=_DISCARDED.format(count))


def _params(ids: tuple[str, ...], *, everything: bool) -> dict[str, Any]:
    if bool(ids) == everything:
        raise click.UsageError("give ids or --all")
    return {"ids": sorted(set(ids))} if ids else {"all": True}


def _change(op: str, params: dict[str, Any], report: str, *, as_json: bool) -> int:
    """Prints how many entries the operation changed, and returns how many ids it missed."""
    from broker_sched.cli import output

    answer = options.connect().request(op, params, timeout=options.BULK_TIMEOUT)
    count: int = answer["count"]
    output.print_answer(answer, as_json=as_json, text=report.format(count))
    return max(len(params.get("ids", ())) - count, 0)
