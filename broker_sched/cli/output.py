"""Jobs as tables and as JSON. Whatever users wrote is printed as plain text."""

import json
from datetime import datetime
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from broker_sched.client.blocking import Client
from broker_sched.logs import STATE_COLOURS, printable

_PAGE = 1000
_UNLIMITED = 10_000


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def plain(value: object) -> Text:
    return Text("" if value is None else printable(str(value)))


def state(name: str) -> Text:
    return Text(name, STATE_COLOURS.get(name, ""))


def list_jobs(client: Client, op: str, params: dict[str, Any], limit: int, as_json: bool) -> None:
    jobs: list[dict[str, Any]] = []
    cursor = None
    while len(jobs) < limit and (cursor or not jobs):
        page = client.request(
            op, params | {"limit": min(limit - len(jobs), _PAGE), "cursor": cursor}
        )
        jobs += page["jobs"]
        if not (cursor := page["cursor"]):
            break
    if as_json:
        print_json(jobs)
    elif jobs:
        _console().print(_table(jobs))
    else:
        click.echo("No dead letters." if op == "dead.list" else "No jobs.")
    if cursor:
        click.echo(f"There are more than {limit}: raise --limit, or add a filter.", err=True)


def show_job(job: dict[str, Any]) -> None:
    submitted = job["job"] or {}
    fields = {
        **{name: job[name] for name in ("id", "task", "state", "reason", "queue", "priority")},
        "description": submitted.get("description"),
        **{
            name: _data(submitted[name]) for name in ("args", "kwargs", "meta") if name in submitted
        },
        **{t: _time(job[f"{t}_at"]) for t in ("submitted", "picked", "started", "finished")},
        "retry at": _time(job["retry_at"]),
        "worker": job["worker"],
        "progress": job["progress"] and _progress(job["progress"]),
        "result": _data(job["result"]) if job["state"] == "succeeded" else None,
        "error": _error(job),
    }
    lines = [f"{name:<12}{value}" for name, value in fields.items() if value is not None]
    for attempt in job["attempts"]:
        replay = f" of replay {attempt['generation'] - 1}" if attempt["generation"] > 1 else ""
        when = _time(attempt["started_at"] or attempt["picked_at"])
        title = f"attempt {attempt['attempt']}{replay}"
        lines += ["", f"{title}: {attempt['state']}, {when}, on {attempt['worker']}"]
        if error := attempt["error"]:
            text = error.get("traceback") or str(_error(attempt))
            lines += [f"  {line}" for line in text.splitlines()]
    click.echo("\n".join(map(printable, lines)))


def _console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:  # One line for each job, for grep.
        console.width = _UNLIMITED
    return console


def _table(jobs: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    # An id is there to be copied, so it is never cut.
    table.add_column("id", min_width=min(max(len(job["id"]) for job in jobs), 40), overflow="fold")
    for name in ("task", "state", "queue", "try", "submitted", "error"):
        table.add_column(name, overflow="fold", no_wrap=name in ("state", "try"))
    for job in jobs:
        error = _error(job)
        table.add_row(
            *(plain(job["id"]), plain(job["task"]), state(job["state"]), plain(job["queue"])),
            *(plain(job["attempt"]), plain(_time(job["submitted_at"], "%m-%d %H:%M:%S"))),
            plain(error and (error if len(error) <= 100 else error[:99] + "…")),
        )
    return table


def _error(job: dict[str, Any]) -> str | None:
    error = job["error"]
    return f"{error['type']}: {error['message']}" if error else job["reason"]


def _progress(progress: dict[str, Any]) -> str:
    total = f" of {progress['total']:g}" if "total" in progress else ""
    return f"{progress['done']:g}{total} {progress.get('message', '')}".rstrip()


def _data(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 2000 else f"{text[:2000]}… (--json has all of it)"


def _time(text: str | None, style: str | None = None) -> str | None:
    if text is None:
        return None
    local = datetime.fromisoformat(text).astimezone()
    return local.strftime(style) if style else local.isoformat(" ", "milliseconds")
