"""Tables and JSON. Whatever users wrote is printed as plain text."""

import itertools
import json
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import click

from broker_sched.client.sync import Client
from broker_sched.logs import STATE_COLOURS, printable
from broker_sched.model.masking import mask

_PAGE_SIZE = 1000
_WIDEST_COLUMN = 40
_LONGEST_NOTE = 150

Data = dict[str, Any]


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def say(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def print_answer(data: Any, *, as_json: bool, text: str) -> None:
    """Prints the data as JSON, or else the line of text that sums it up."""
    if as_json:
        print_json(data)
    else:
        say(text)


def print_list(
    client: Client,
    op: str,
    params: Data,
    *,
    limit: int,
    as_json: bool,
    show: Callable[[list[Data]], None],
    noun: str,
) -> None:
    """Fetches up to `limit` entries of a list operation, page by page, and prints them."""
    found: list[Data] = []
    cursor = None
    while len(found) < limit:
        page_size = min(limit - len(found), _PAGE_SIZE)
        page = client.request(op, params | {"limit": page_size, "cursor": cursor})
        cursor = page.pop("cursor")
        _, entries = page.popitem()  # A page's other field is its list, such as "jobs".
        found += entries
        if not cursor:
            break
    if as_json:
        print_json(found)
    elif found:
        show(found)
    else:
        click.echo(f"No {noun} match." if params else f"No {noun}.")
    if cursor:
        click.echo(f"There are more than {limit}: raise --limit, or add a filter.", err=True)


def table(
    header: Sequence[str], rows: Sequence[Sequence[object]], notes: Sequence[str | None] = ()
) -> None:
    """Prints a table, with each note on a line below its row.

    A long cell is never cut, since it may be an id that the reader wants to copy.
    """
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*lines, strict=True)]
    widths[-1] = 0  # No padding at the end of a line.

    def print_line(cells: list[str], *, bold: bool) -> None:
        styled = (
            click.style(cell.ljust(width), fg=STATE_COLOURS.get(cell), bold=bold)
            for cell, width in zip(cells, widths, strict=True)
        )
        click.echo("  ".join(styled))

    print_line(lines[0], bold=True)
    for cells, note in itertools.zip_longest(lines[1:], notes):
        print_line(cells, bold=False)
        if note:
            short = note if len(note) <= _LONGEST_NOTE else note[: _LONGEST_NOTE - 1] + "…"
            click.secho(f"  {printable(short)}", dim=True)


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))


def fields(values: Data) -> None:
    """Prints a line for each name whose value is not None."""
    for name, value in values.items():
        if value is not None:
            say(f"{name:<12}{value}")


def error_text(subject: Data) -> str | None:
    error = subject["error"]
    return f"{error['type']}: {error['message']}" if error else subject["reason"]


def counts_text(by_state: dict[str, int] | None) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in sorted((by_state or {}).items()))


def json_text(value: Any, longest: int = 2000) -> str:
    """A value for people to read, and so with its secrets masked."""
    text = json.dumps(mask(value), ensure_ascii=False)
    return text if len(text) <= longest else f"{text[:longest]}… (--json has all of it)"


def exact_time(text: str | None) -> str | None:
    return text and datetime.fromisoformat(text).astimezone().isoformat(" ", "milliseconds")


def short_time(text: str | None) -> str | None:
    if text is None:
        return None
    local = datetime.fromisoformat(text).astimezone()
    is_this_year = local.year == datetime.now().astimezone().year
    return local.strftime("%m-%d %H:%M:%S" if is_this_year else "%Y-%m-%d %H:%M")


def print_cancel_outcome(answer: Data, as_json: bool) -> None:
    """Prints what a cancel achieved, and exits with 1 if the job or run had finished."""
    meaning = {
        "cancelled": "it will not run",
        "pending": "workers will drop it, unless one has just started it",
        "already_started": "it is told to stop, and a durable function may clean up first",
        "already_finished": "nothing was changed",
    }
    outcome = answer["outcome"]
    if answer["id"] is None:
        meaning[outcome] = "there is no such job; one that arrives within an hour will be dropped"
    print_answer(answer, as_json=as_json, text=f"{outcome}: {meaning[outcome]}")
    if outcome == "already_finished":
        raise click.exceptions.Exit(1)
