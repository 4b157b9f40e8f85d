"""Tables and JSON. Whatever users wrote is printed as plain text."""

import json
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import click

from broker_sched.client.sync import Client
from broker_sched.logs import STATE_COLOURS, printable

_PAGE = 1000

Data = dict[str, Any]


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def say(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def listing(
    client: Client,
    op: str,
    params: Data,
    limit: int,
    as_json: bool,
    show: Callable[[list[Data]], None],
    what: str,
) -> None:
    found: list[Data] = []
    cursor = None
    while len(found) < limit:
        page = client.request(
            op, params | {"limit": min(limit - len(found), _PAGE), "cursor": cursor}
        )
        cursor = page.pop("cursor")
        found += page.popitem()[1]
        if not cursor:
            break
    if as_json:
        print_json(found)
    elif found:
        show(found)
    else:
        click.echo(f"No {what} match." if params else f"No {what}.")
    if cursor:
        click.echo(f"There are more than {limit}: raise --limit, or add a filter.", err=True)


def table(
    header: Sequence[str], rows: Sequence[Sequence[object]], notes: Sequence[str | None] = ()
) -> None:
    """Nothing is cut, since ids are there to be copied. A note goes on a line below its row."""
    cells = [
        ["-" if cell is None else printable(str(cell)) for cell in row] for row in (header, *rows)
    ]
    widths = [min(max(map(len, column)), 40) for column in zip(*cells, strict=True)]
    widths[-1] = 0
    for index, row in enumerate(cells):
        styled = (
            click.style(cell.ljust(width), fg=STATE_COLOURS.get(cell), bold=not index)
            for cell, width in zip(row, widths, strict=True)
        )
        click.echo("  ".join(styled))
        if index and notes and (note := notes[index - 1]):
            click.secho(f"  {printable(note if len(note) <= 150 else note[:149] + '…')}", dim=True)


def fields(values: Data) -> None:
    for name, value in values.items():
        if value is not None:
            say(f"{name:<12}{value}")


def error_of(subject: Data) -> str | None:
    error = subject["error"]
    return f"{error['type']}: {error['message']}" if error else subject["reason"]


def counts(by_state: dict[str, int] | None) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in sorted((by_state or {}).items()))


def data(value: Any, longest: int = 2000) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= longest else f"{text[:longest]}… (--json has all of it)"


def exact_time(text: str | None) -> str | None:
    return text and datetime.fromisoformat(text).astimezone().isoformat(" ", "milliseconds")


def short_time(text: str | None) -> str | None:
    if text is None:
        return None
    local = datetime.fromisoformat(text).astimezone()
    is_this_year = local.year == datetime.now().astimezone().year
    return local.strftime("%m-%d %H:%M:%S" if is_this_year else "%Y-%m-%d %H:%M")


def cancelled(answer: Data, as_json: bool) -> None:
    """Exits with 1 if it came too late."""
    meaning = {
        "cancelled": "it will not run",
        "pending": "workers will drop it, unless one has just started it",
        "already_started": "its worker is told to stop it",
        "already_finished": "nothing was changed",
    }
    outcome = answer["outcome"]
    if answer["id"] is None:
        meaning[outcome] = "there is no such job; one that arrives within an hour will be dropped"
    print_json(answer) if as_json else click.echo(f"{outcome}: {meaning[outcome]}")
    if outcome == "already_finished":
        raise click.exceptions.Exit(1)
