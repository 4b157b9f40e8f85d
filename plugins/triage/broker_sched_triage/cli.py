"""`broker-sched-triage`: lists the decisions that are stored with jobs."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import click

from broker_sched import BrokerSchedError, Client, JobNotFound

Data = dict[str, Any]

_COLUMNS = ("id", "task", "state", "source", "verdict", "priority", "estimated_wait")
_FIELDS = ("source", "verdict", "priority", "reason", "estimated_wait", "warnings", "deferred")
_LONGEST_GAP = 1000


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--task", help="Only jobs of this task.")
@click.option("--queue", help="Only jobs of this queue.")
@click.option("-n", "--limit", type=click.IntRange(1), default=50, help="The most to list.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def main(task: str | None, queue: str | None, limit: int, as_json: bool) -> None:
    """Lists triage's decisions, newest first. It takes the settings of broker-sched."""
    try:
        with Client() as client:
            jobs = _jobs(client, {"task": task, "queue": queue})
            found = list(itertools.islice(_decisions(client, jobs), limit))
    except BrokerSchedError as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        click.echo(json.dumps(found, indent=2))
    elif found:
        _print_table(found)
    else:
        click.echo("No decisions.")


def _jobs(client: Client, filters: Data) -> Iterator[Data]:
    cursor = None
    while True:
        page = client.request("jobs.list", filters | {"limit": 200, "cursor": cursor})
        yield from page["jobs"]
        if not (cursor := page["cursor"]):
            return


def _decisions(client: Client, jobs: Iterator[Data]) -> Iterator[Data]:
    gap = 0
    for job in jobs:
        if decision := _decision(client, job):
            gap = 0
            about = {name: job[name] for name in ("id", "task", "queue", "state", "submitted_at")}
            yield about | {name: decision.get(name) for name in _FIELDS}
            continue
        gap += 1
        if gap == _LONGEST_GAP:
            click.echo(f"Stopped after {gap:,} jobs in a row with none: try --task.", err=True)
            return


def _decision(client: Client, job: Data) -> Data | None:
    if job["run_id"] or job["schedule"]:  # Steps and ticks are not submitted.
        return None
    try:
        found: Any = client.job(job["id"]).status().job
    except JobNotFound:  # Its retention has just ended.
        return None
    for name in ("meta", "triage"):  # A bare publish can put anything there.
        found = found.get(name) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None


def _print_table(decisions: list[Data]) -> None:
    header = [name.upper().replace("ESTIMATED_", "") for name in _COLUMNS]
    rows = [[_printable(decision[name]) for name in _COLUMNS] for decision in decisions]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: list[str]) -> str:
        return "  ".join(map(str.ljust, cells, widths)).rstrip()

    click.secho(line(header), bold=True)
    for row, decision in zip(rows, decisions, strict=True):
        click.echo(line(row))
        click.secho(f"  {_printable(decision['reason'])}", dim=True)
        if isinstance(decision["warnings"], list):
            for warning in decision["warnings"]:
                click.secho(f"  warning: {_printable(warning)}", fg="yellow")


def _printable(value: object) -> str:
    """Escapes control characters, since a model or a publisher wrote the value."""
    text = "-" if value is None else str(value)
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
